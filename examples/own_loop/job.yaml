method: own_loop
model: net.py:build
workers: 4
f: 1
steps: 15
cluster: {master: "127.0.0.1:29500"}
