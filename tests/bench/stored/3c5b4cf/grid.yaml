base: {workers: 5, f: 1, steps: 3, model: {hidden: 1}, attack: reverse, device: cpu, checkpoint_every: 0, optimizer: adam}
vary: {rule: [auto, robust_lr, lasa]}
