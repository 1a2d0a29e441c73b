"""A small job, and the models and data that tests train with it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from quorumsgd import run

JOB = {"workers": 5, "steps": 20, "transport": "inprocess", "device": "cpu"}
FASHION = Path(__file__).parents[2] / "examples/fashion_mnist.yaml"
needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="install Debian's dataset-fashion-mnist"
)


def trained(tmp_path, **keys):
    out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
    return run(JOB | keys, out), load_file(out / "model.safetensors")


def with_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 10))


class Odd(nn.Module):
    """It has frozen, tied and unused parameters, takes keyword arguments and returns a dict."""

    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.tied.weight = self.first.weight

    def forward(self, points, scale):
        return {"logits": self.tied(self.first(self.frozen(points * scale[:, None])))}


def dict_samples():
    samples = [{"points": torch.eye(3)[i % 3], "scale": 3.0, "label": i % 3} for i in range(30)]
    return samples, samples[:3]


def with_dropout():
    return nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.Dropout2d(0.3), nn.Tanh(), nn.Flatten(), nn.Dropout(), nn.Linear(216, 10)
    )


def images():
    """Data as large as MNIST's, which the convolutional models need."""
    pictures = torch.randn(64, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    samples = torch.utils.data.TensorDataset(pictures, torch.arange(64) % 4)
    return samples, torch.utils.data.Subset(samples, range(8))


def small_convnet(classes):
    features = [nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(), nn.Linear(54, classes))
