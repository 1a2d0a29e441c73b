format: 1
seed: 1
steps: 4
epochs: null
workers: 3
f: 1
round_f: null
attackers: 0
rule: {name: scaled_caf, clip: 0.35, trim: 1.0}
audit: null
attack: none
method: sgd
model: {name: mlp, hidden: 2}
loss: {name: cross_entropy, label_smoothing: 0.0, weight: null, ignore_index: -100}
data: {name: csv, label: ill, test: null, test_fraction: 0.2, private: false, ignore: null, decimal: null, standardise: true,
  classes: null, header: null, missing: refuse, categorical: null, standardise_targets: false, path: /tmp/stored/ill.csv}
split: iid
balance_classes: false
validation: 0.0
batch: 4
accumulate: 1
worker_momentum: 0.9
optimizer: {name: adam, lr: 0.1}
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
quorum: 2
min_f: 0
grace: null
patience: 60.0
eval_every: 2
eval_batch: null
metrics:
- {name: recall, average: macro}
keep_best: recall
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
