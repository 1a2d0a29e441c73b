"""Your own model, data and loss: predict a pendulum's period from its length and its swing."""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset, random_split


def swings(count: int = 4000) -> list[Dataset]:
    """Return (train, test). Random draws here follow the run's seed."""
    length, angle = torch.rand(count) * 2 + 0.1, torch.rand(count) * 1.5
    period = 2 * math.pi * (length / 9.81).sqrt() * (1 + angle**2 / 16 + 11 * angle**4 / 3072)
    return random_split(TensorDataset(torch.stack([length, angle], dim=1), period), [0.9, 0.1])


class Net(nn.Sequential):
    def __init__(self, width: int = 16) -> None:
        super().__init__(nn.BatchNorm1d(2), nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1), nn.Flatten(0))


def huber(outputs: Tensor, targets: Tensor, delta: float = 1.0) -> Tensor:
    return nn.functional.huber_loss(outputs, targets, delta=delta)
