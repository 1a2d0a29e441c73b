"""A small job for each method, and a model whose steps can be followed on paper."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.runs.training import trained

GAN = {"model": {"name": "mlp_gan", "hidden": 32, "latent": 8}, "optimizer": {"lr": 0.003}}
QUDIO = {"loss": "qudio", "data": "two_digits", "batch": 8, "optimizer": {"lr": 0.2, "momentum": 0.9}}
JOBS = {
    "local_sgd": {"method": {"name": "local_sgd", "fraction": 0.8, "local_steps": 2}},
    "dp_fedavg": {
        "method": {
            "name": "dp_fedavg",
            "fraction": 0.6,
            "local_steps": 2,
            "noise": 0.001,
            "secret": False,
            "server_optimizer": {"momentum": 0.5},
        }
    },
    "diloco": {"method": {"name": "diloco", "local_steps": 2}},
    "sam": {"method": "sam"},
    "sampa": {"method": "sampa"},
    "sampa in pairs": {"method": {"name": "sampa", "pairs": True}, "workers": 6},
    "d_rr": {"method": "d_rr"},
    "cd_grab": {"method": "cd_grab", "batch": 64},
    "md_gan": {"method": {"name": "md_gan", "disc_steps": 1, "eval_samples": 300}, **GAN},
    "fegan": {"method": {"name": "fegan", "local_steps": 2, "fraction": 0.8, "eval_samples": 300}, **GAN},
    "qudio": {
        "method": {"name": "local_sgd", "local_steps": 1},
        "model": {"name": "qudio", "layers": 2, "shots": 100},
        **QUDIO,
    },
}
JOBS = {name: {"workers": 5, "f": 1, "steps": 10, **job} for name, job in JOBS.items()}
NORMED = {"model": {"name": "lsgan", "width": 1, "latent": 4}, "batch": 4, "f": 0, "attack": "none", "workers": 3}
TRUSTING = {
    "md_gan with swaps": JOBS["md_gan"]
    | NORMED
    | {"method": JOBS["md_gan"]["method"] | {"swap_every": 3, "eval_samples": 4}},
    "fegan by class": JOBS["fegan"]
    | NORMED
    | {"method": JOBS["fegan"]["method"] | {"fraction": 0.3, "eval_samples": 4}, "split": "dirichlet"},
}


class Point(nn.Module):
    def __init__(self, *start):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, centres):
        return (self.x - centres).square().sum(1).mean() / 2


def centred_at(*centres):
    def load(rank):
        samples = TensorDataset(torch.full((2, 1), float(centres[rank or 0])), torch.zeros(2))
        return samples, samples

    return load


def path(tmp_path, steps, **keys):
    keys = {"loss": "model", "worker_momentum": 0, "workers": 2, **keys}
    return [trained(tmp_path, steps=step, **keys)[1]["x"][0].item() for step in range(1, steps + 1)]
