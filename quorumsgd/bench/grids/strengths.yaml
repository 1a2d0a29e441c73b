# The standard test for scaled_caf alone, with the attacks made against it in other shapes and strengths.
name: Other strengths against scaled_caf
base:
  data: fashion_mnist
  model: {name: mlp, hidden: 24}
  workers: 15
  f: 3
  rule: scaled_caf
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
    [{name: edge, goal: decay, power: 0}, {name: edge, goal: decay, power: 0.5}, {name: edge, goal: decay, power: 2},
     {name: edge, power: 0.5}, {name: edge, power: 2}, {name: shift, z: 2}, {name: alie, z: 1.5},
     {name: slow_flip, scale: 8, rate: 0.003}]
  seed: [1, 2, 3]
