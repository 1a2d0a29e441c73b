# 2 of 9 workers start to lie at step 50, on non-IID data. Audits find and ban both, and their steps are made again.
steps: 200
workers: 9
f: 2
attack: {name: alie, z: 1, start: 50}
split: {name: dirichlet, alpha: 0.3}
optimizer: {name: sgd, lr: 0.3}
