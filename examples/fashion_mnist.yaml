# 15 workers, of which 3 send their gradient times -10. The data is Debian's dataset-fashion-mnist, or is downloaded.
seed: 1
steps: 400
workers: 15
f: 3
rule: median
attack: reverse
model: {name: mlp, hidden: 24}
data: fashion_mnist
batch: 32
worker_momentum: 0.9
optimizer: {name: sgd, lr: 0.1}
schedule: {name: multi_step, milestones: [300], gamma: 0.2}
