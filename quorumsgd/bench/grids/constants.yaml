# Chooses the constants of scaled_caf: the standard test on other seeds, judged on a validation split.
# The defaults have the best worst case among those that lose at most a point to the best with no attack.
name: The constants of scaled_caf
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
  eval_every: 0
  checkpoint_every: 0
  batched: true
vary:
  attack: [none, edge, {name: edge, goal: decay}]
  seed: [11, 12, 13]
tune:
  rule.clip: [0.2, 0.35, 0.5]
  rule.trim: [1, 1.5, 2]
