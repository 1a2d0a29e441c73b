# A small convolutional net on Fashion-MNIST. 3 of 15 workers send the honest mean less 1.5 standard deviations.
steps: 2000
workers: 15
f: 3
rule: arc+caf
attack: {name: alie, z: 1.5}
model: convnet
data: fashion_mnist
batch: 32
optimizer: {name: adam, lr: 0.003, betas: [0, 0.999]}   # the workers keep the momentum
schedule: cosine
eval_every: 500
checkpoint_every: 500
