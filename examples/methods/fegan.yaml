# 4 workers each train a whole GAN for 20 steps a round, and one reverses its change. See samples/ in the run's folder.
method: {name: fegan, local_steps: 20}
model: {name: dcgan, width: 16}
workers: 4
f: 1
data: fashion_mnist
attack: reverse
optimizer: {lr: 0.001}
steps: 40
eval_every: 10
