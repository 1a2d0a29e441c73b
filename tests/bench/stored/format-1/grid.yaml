base: {workers: 3, f: 1, steps: 3, model: {name: mlp, hidden: 1}, attack: reverse, device: cpu, checkpoint_every: 0}
vary: {rule: [median, krum]}
