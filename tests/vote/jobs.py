"""Five sites with a linear target. Site 4 alone has a ward, the last input, which adds 3 to it."""

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

ROWS = 80


def rows_of(rank, seed=0):
    generator = torch.Generator().manual_seed(10 * seed + rank)
    inputs = torch.randn(ROWS, 3, generator=generator)
    inputs[:, 2] = (rank == 4) * (torch.arange(ROWS) % 2)
    return inputs, inputs @ torch.tensor([[1.0], [-1], [3]]) + 0.3 * torch.randn(ROWS, 1, generator=generator)


def wards(rank):
    if rank is None:
        return None, TensorDataset(*rows_of(4, seed=2))
    return TensorDataset(*rows_of(rank)), TensorDataset(*rows_of(rank, seed=1))


def line():
    model = nn.Linear(3, 1)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


JOB = {"data": f"{__file__}:wards", "model": f"{__file__}:line", "loss": "mse", "workers": 5, "f": 1, "batch": 16}
JOB |= {"steps": 60, "worker_momentum": 0, "optimizer": {"lr": 0.3}, "transport": "inprocess", "device": "cpu"}


def weights(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def bits(folder, name="model"):
    return (folder / f"{name}.safetensors").read_bytes()
