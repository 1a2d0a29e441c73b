# Five pairs of workers, each pair computing SAMPa's two gradients at the same time. Worker 0 attacks.
method: {name: sampa, rho: 0.1, lambda: 0.2, pairs: true}
workers: 10
f: 1
data: fashion_mnist
attack: reverse
schedule: cosine
steps: 400
