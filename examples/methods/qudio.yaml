# A simulated 6-qubit classifier tells zeros from ones, with noise and 100 shots a circuit. One worker of 4 attacks.
method: {name: local_sgd, local_steps: 4}
model: {name: qudio, noise: 0.001, shots: 100}
loss: qudio
data: two_digits
workers: 4
f: 1
attack: reverse
batch: 16
optimizer: {name: sgd, lr: 0.2, momentum: 0.9}
steps: 30
eval_every: 5
