# Two epochs, the second in an order that the server has balanced. Worker 0 attacks, so each has its own running sum.
method: cd_grab
workers: 7
f: 1
data: fashion_mnist
attack: reverse
schedule: cosine
steps: 534
