workers: 3
steps: 4
batch: 4
transport: inprocess
device: cpu
model: {hidden: 2}
optimizer: {lr: 0.0001}
loss: mse
data: {name: csv, path: houses.csv, label: price}
