# The standard test with one thing changed at a time, against the attacks that do the most harm there.
name: Beyond the standard test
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
cases:
  iid: {split: iid}
  25 workers: {workers: 25, f: 5}
  convnet: {model: convnet}
vary:
  rule: [scaled_caf, reputation, arc+caf, nnm+trimmed_mean, flag, median]
  attack: [none, sign_flip, {name: alie, z: 1}, optimal_alie, shift, slow_flip]
  seed: [1]
