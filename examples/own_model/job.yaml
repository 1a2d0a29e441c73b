model: {name: pendulum.py:Net, width: 32}
data: pendulum.py:swings
loss: {name: pendulum.py:huber, delta: 0.5}
workers: 5
f: 1
attack: reverse
rule: median
steps: 300
optimizer: {name: sgd, lr: 0.1}
schedule: cosine
