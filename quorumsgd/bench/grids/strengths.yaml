# The standard test for the default rule alone, with the attacks made against it at other strengths.
name: Other strengths against the default
base:
  data: fashion_mnist
  model: {name: mlp, hidden: 24}
  workers: 15
  f: 3
  split: {name: dirichlet, alpha: 0.3}
  batch: 32
  worker_momentum: 0.9
  optimizer: {name: sgd, lr: 0.1}
  schedule: {name: multi_step, milestones: [300], gamma: 0.2}
  steps: 400
  eval_every: 100
  checkpoint_every: 0
  batched: true
vary:
  attack:
    [{name: shift, z: 0.5}, {name: shift, z: 0.8}, {name: shift, z: 2}, {name: shift, z: 4},
     {name: slow_flip, scale: 2, rate: 0.05}, {name: slow_flip, scale: 2, rate: 0.01},
     {name: slow_flip, scale: 4, rate: 0.01}, {name: slow_flip, scale: 8, rate: 0.003}]
  seed: [1, 2, 3]
