# The standard test: every gradient attack, on non-IID data.
name: The standard test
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
  400 steps: {}
  1600 steps: {steps: 1600, eval_every: 400, schedule.milestones: [1200]}
vary:
  rule: [auto, scaled_caf, reputation, arc+caf, nnm+trimmed_mean, flag, median, krum, average]
  attack:
    [none, nan, inf, random, gaussian, reverse, sign_flip, drop, ipm, optimal_ipm, alie, {name: alie, z: 1},
     optimal_alie, mimic, min_max, min_sum, fang, label_flip, backdoor, {name: backdoor, trigger: checker},
     {name: backdoor, trigger: blend}, shift, optimal_shift, slow_flip, pair, spread, edge,
     {name: edge, goal: decay}, {name: edge, goal: backdoor}, cheat, dba, neurotoxin, poisonedfl,
     sway, pixel_backdoor, {name: tie, groups: [[0, 2, 4, 6], [5, 7, 9]]},
     {name: within_tolerance, goal: pixel_backdoor}, {name: rare_lies, goal: backdoor},
     {name: rare_lies, goal: backdoor, period: 1, start: 285, stop: 289},
     {name: rare_lies, goal: backdoor, period: 1, final_steps: 15, spared_steps: 10}]
  seed: [1, 2, 3]
