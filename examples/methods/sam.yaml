# Sharpness-aware training, with two exchanges a step. One worker of 7 sends both its gradients times -10.
method: {name: sam, rho: 0.05}
workers: 7
f: 1
data: fashion_mnist
attack: reverse
schedule: cosine
steps: 400
