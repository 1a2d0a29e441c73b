# A short run of ResNet-18 with one attacker among 7 workers. Use `data: cifar10` and more steps on a GPU.
steps: 30
workers: 7
f: 1
rule: median
attack: reverse
model: resnet18
data: fashion_mnist
batch: 32
worker_momentum: 0.5
optimizer: {name: sgd, lr: 0.05}
