# The comparison of the Flag Aggregator paper. It downloads CIFAR-10 and needs GPUs.
# "Flag Aggregator: Scalable Distributed Training under Failures and Augmented Losses using Convex Optimization",
# https://arxiv.org/abs/2302.05865
name: Flag Aggregator
base:
  data: cifar10
  model: resnet18_small
  workers: 15
  batch: 128
  worker_momentum: 0
  optimizer: {name: sgd, lr: 0.2, momentum: 0.9, weight_decay: 5e-4}
  schedule: {name: step, step_size: 260, gamma: 0.2}   # every 10 epochs of 26 steps
  steps: 1040
  eval_every: 26
vary:
  rule: [{name: flag, r: 8, iterations: 1}, multi_krum, bulyan, median, trimmed_mean, meamed, phocas, scaled_caf]
  attack: [random, drop, reverse, ipm]
  f: [1, 2, 3]
