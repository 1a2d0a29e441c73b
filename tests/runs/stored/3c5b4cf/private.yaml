workers: 3
steps: 4
batch: 4
transport: inprocess
device: cpu
model: {hidden: 2}
method: {name: dp_fedavg, fraction: 0.7}
