# On sorted labels, buckets of 2 help against mimic. The effect is from Karimireddy, He and Jaggi,
# "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing", https://arxiv.org/abs/2006.09365
name: Bucketing against mimic
base:
  data: fashion_mnist
  workers: 25
  f: 5
  attack: mimic
  split: label_sorted
  worker_momentum: 0
  optimizer: {name: sgd, lr: 0.05}
  schedule: {name: multi_step, milestones: [450], gamma: 0.2}
  steps: 600
  checkpoint_every: 0
  batched: true
vary:
  rule:
    [average, bucketing+average, krum, bucketing+krum, median, bucketing+median, geometric_median,
     bucketing+geometric_median, centered_clipping, bucketing+centered_clipping, reputation, scaled_caf]
  seed: [1, 2, 3]
