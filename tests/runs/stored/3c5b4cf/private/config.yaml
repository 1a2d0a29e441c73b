format: 1
seed: 1
steps: 4
epochs: null
workers: 3
f: 0
round_f: null
attackers: 0
rule: average
audit: null
attack: none
method: {name: dp_fedavg, local_steps: 4, fraction: 0.7, server_lr: 1.0, proximal: 0.0, server_optimizer: null, clip: 1.0,
  noise: 1.0, delta: 1.0e-05, secret: auto}
model: {name: mlp, hidden: 2}
loss: {name: cross_entropy, label_smoothing: 0.0, weight: null, ignore_index: -100}
data: digits
split: iid
balance_classes: false
validation: 0.0
batch: 4
accumulate: 1
worker_momentum: 0.0
optimizer: {name: sgd, lr: 0.1}
clip_grad_norm: null
schedule: {name: constant, warmup: 0}
start_from: null
device: cpu
precision: float32
threads: 1
loaders: null
compile: false
deterministic: false
transport: inprocess
isolate: null
batched: false
wire: float32
compress: none
deadline: 30.0
quorum: 3
min_f: 0
grace: null
patience: 60.0
eval_every: 100
eval_batch: null
metrics: []
keep_best: null
early_stop: null
callbacks: []
checkpoint_every: 100
tensorboard: false
prometheus: null
servers: 1
f_servers: 0
server_attack: none
model_rule: median
agree_every: 1
cluster: null
interface: null
keys: null
insecure: false
