format: 1
seed: 1
steps: 8
workers: 3
f: 1
attackers: 1
rule: {name: centered_clipping, tau: auto, iterations: 1}
attack: {name: stale, start: 1, lag: 5, relabel: true}
method: sgd
model: {name: mlp, hidden: 2}
loss: {name: cross_entropy, label_smoothing: 0.0}
data: digits
split: iid
batch: 32
accumulate: 1
worker_momentum: 0.9
optimizer: {name: adam, lr: 0.001}
schedule: {name: step, gamma: 0.99, warmup: 0, step_size: 9}
start_from: null
device: cpu
precision: float32
threads: 1
transport: inprocess
wire: float32
deadline: 30.0
quorum: 2
patience: 60.0
eval_every: 10
checkpoint_every: 7
tensorboard: false
servers: 1
f_servers: 0
server_attack: none
model_rule: median
agree_every: 1
cluster: null
keys: null
insecure: false
