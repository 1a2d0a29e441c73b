# Each round, 9 of 15 workers take 4 steps on their own data. Two workers send their change times -10.
method: {name: local_sgd, local_steps: 4, fraction: 0.6}
workers: 15
f: 2
data: fashion_mnist
attack: reverse
split: {name: dirichlet, alpha: 1}
schedule: cosine
steps: 200
