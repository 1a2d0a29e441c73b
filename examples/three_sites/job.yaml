# Three sites with private tables, of which one may lie. docs/how-to/three-sites.md walks through it.
transport: grpc
cluster: {master: "127.0.0.1:29500"} # the server's name or address, as the sites reach it
keys: keys
workers: 3
f: 1
data: {name: csv, path: "site-{rank}.csv", label: crop}
steps: 300
patience: 3600 # the sites need not start at once
