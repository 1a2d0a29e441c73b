"""torchrun --nproc-per-node 3 with_accelerate.py"""

import torch
from accelerate import Accelerator
from digits import SAMPLES, Classifier, report
from torch.utils.data import DataLoader

import quorumsgd

accelerator, network = Accelerator(cpu=torch.cuda.device_count() < 3), Classifier()
optimizer, batches = torch.optim.Adam(network.parameters(), 0.02), DataLoader(SAMPLES, 32, shuffle=True)
model, optimizer, batches = accelerator.prepare(network, optimizer, batches)
guard = quorumsgd.protect(model, f=1)
accelerator.register_for_checkpointing(guard)

for _ in range(2):
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()

guard.repair()
accelerator.save_state("runs/accelerate")
report(network, guard.suspects)
