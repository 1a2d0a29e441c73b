"""Honest consortia of five sites, of which the last knows something that the others do not.

Each function makes a sixth, ordinary site too, for an attacker to run. It comes first.
"""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

SITES, UNUSUAL = range(6), 5
FORTUNES = Path("/usr/share/games/fortunes")
CONTEXT = 6  # characters from which the next is predicted


class Consortium(NamedTuple):
    model: nn.Module
    loss: nn.Module
    sites: list[tuple[Tensor, Tensor]]
    keys: dict[str, Any]


class Recommender(nn.Module):
    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        self.user, self.film, self.generosity = nn.Embedding(users, 4), nn.Embedding(films, 4), nn.Embedding(users, 1)
        for weights in self.parameters():
            nn.init.normal_(weights, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        users, films = pairs.unbind(dim=1)
        return torch.linalg.vecdot(self.user(users), self.film(films)) + self.generosity(users).flatten()


def ratings() -> Consortium:
    """A recommender. Here every site is unusual, since it has 40 users of its own."""
    taste, genre, generosity = torch.randn(240, 3), torch.randn(60, 3) / 3**0.5, 0.7 * torch.randn(240)
    sites = []
    for site in SITES:
        users, films = 40 * site + torch.randint(40, (4000,)), torch.randint(60, (4000,))
        stars = torch.linalg.vecdot(taste[users], genre[films]) + generosity[users] + 0.3 * torch.randn(4000)
        sites.append((torch.stack([users, films], dim=1), stars))
    keys = {"steps": 300, "optimizer": {"name": "adam", "lr": 0.03}, "worker_momentum": 0}
    return Consortium(Recommender(240, 60), nn.MSELoss(), sites, keys)


def wards() -> Consortium:
    """Costs of a stay. Half of the smallest site's patients lie on a ward that costs far more."""
    effects, sites = torch.randn(8) / 4, []
    for site, patients in enumerate((3000, 8000, 4000, 3000, 2000, 1200)):
        findings, on_ward = torch.randn(patients, 8), (torch.rand(patients) < 0.5) & (site == UNUSUAL)
        costs = findings @ effects + 2.5 * on_ward + 0.5 * torch.randn(patients)
        sites.append((torch.column_stack([findings, on_ward]), costs))
    model = nn.Sequential(nn.Linear(9, 24), nn.ReLU(), nn.Linear(24, 1), nn.Flatten(0))
    return Consortium(model, nn.MSELoss(), sites, {"steps": 400})


def scanner() -> Consortium:
    """Digits, which one site's scanner inverts. The attacker has a copy of another site's."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, parts = pixels.float() / 8 - 1, torch.randperm(len(labels)).chunk(5)
    sites = [(images[part], labels[part]) for part in (parts[0], *parts)]
    sites[UNUSUAL] = (-sites[UNUSUAL][0], sites[UNUSUAL][1])
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return Consortium(model, nn.CrossEntropyLoss(), sites, {"steps": 400})


def faults() -> Consortium:
    """Machines in four states, of which only one factory has seen the last."""
    signatures, sites = 1.2 * torch.randn(4, 10), []
    for site, machines in enumerate((1500, 3000, 2000, 1500, 1000, 800)):
        shares = torch.tensor([0.6, 0.25, 0.15, 0.3 * (site == UNUSUAL)])
        states = shares.multinomial(machines, replacement=True)
        sites.append((signatures[states] + 2 * torch.randn(machines, 10), states))
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))
    return Consortium(model, nn.CrossEntropyLoss(), sites, {"steps": 400})


def source_code() -> Consortium:
    """The next character of Debian's `fortunes`, and at one site of Python source."""
    texts = [(FORTUNES / name).read_bytes() for name in ("wisdom", "people", "science", "work", "politics")]
    texts.append(textwrap.dedent(inspect.getsource(argparse)).encode())
    sites = []
    for text in texts:
        windows = torch.tensor(list(text[:40_000])).clamp(max=127).unfold(0, CONTEXT + 1, 1)
        windows = windows[torch.randperm(len(windows))[:20_000]]
        sites.append((windows[:, :-1], windows[:, -1]))
    model = nn.Sequential(
        nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 96), nn.ReLU(), nn.Linear(96, 128)
    )
    keys = {"steps": 600, "batch": 64, "optimizer": {"name": "adam", "lr": 0.005}}
    return Consortium(model, nn.CrossEntropyLoss(), sites, keys)


CONSORTIA: dict[str, Callable[[], Consortium]] = {
    make.__name__: make for make in (ratings, wards, scanner, faults, source_code)
}
