workers: 3
steps: 4
batch: 4
transport: inprocess
device: cpu
model: {hidden: 2}
f: 1
optimizer: {name: adam, lr: 0.1}
data: {name: csv, path: ill.csv, label: ill}
metrics: [recall]
keep_best: recall
eval_every: 2
