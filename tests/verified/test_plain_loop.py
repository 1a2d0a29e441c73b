"""What only one worker knows is learnt as a plain loop learns it, also while that worker lies."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd import run

SITES, SAMPLES, STEPS = 5, 24, 30


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(4 * SITES, 3), nn.Embedding(6, 3)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def ratings():
    """Every user has a few ratings, so few workers touch its row."""
    pairs = torch.cartesian_prod(torch.arange(4 * SITES), torch.arange(6))
    return Ratings(), (pairs, torch.randn(len(pairs)))


def wards():
    """Three samples come from a ward whose costs are far higher."""
    inputs = torch.cat([torch.randn(SITES * SAMPLES, 4), (torch.arange(SITES * SAMPLES) < 3)[:, None]], 1)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1), nn.Flatten(0))
    return model, (inputs, inputs[:, 0] + 3 * inputs[:, 4])


@pytest.mark.parametrize("make", [ratings, wards])
def test_the_default_under_attack_gives_the_weights_of_a_plain_loop(make, tmp_path):
    """Each batch is a whole shard, so the mean of the workers' gradients is the gradient on all the data."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, (inputs, targets) = make()
    data = TensorDataset(inputs, targets)
    job = {"model": model, "data": (data, data), "loss": "mse", "workers": SITES, "batch": SAMPLES, "steps": STEPS}
    job |= {"optimizer": {"name": "adam", "lr": 0.03}, "transport": "inprocess"}
    run(job | {"f": 3, "attack": {"name": "sign_flip", "start": 5}}, tmp_path)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()), atol=1e-4, rtol=0)
