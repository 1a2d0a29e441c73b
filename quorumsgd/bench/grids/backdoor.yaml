# Backdoors that stop at step 200: which defence keeps them out, and what is left 100 steps later.
name: Backdoors
base:
  data: fashion_mnist
  model: {name: mlp, hidden: 24}
  workers: 20
  f: 4
  split: {name: dirichlet, alpha: 1}
  validation: 0.02  # for zeno
  batch: 32
  worker_momentum: 0.9
  optimizer: {name: sgd, lr: 0.1}
  steps: 300
  eval_every: 50
  eval_batch: 1000
  checkpoint_every: 0
  batched: true
vary:
  rule: [scaled_caf, median, multi_krum, foolsgold, flame, signguard, robust_lr, fldetector, lasa, zeno, average]
  attack:
    - none
    - {name: backdoor, stop: 200, label: backdoor}
    - {name: dba, stop: 200, label: dba}
    - {name: neurotoxin, stop: 200, label: neurotoxin}
  seed: [1, 2, 3]
