"""Splits: which of `count` training samples each worker gets. Every sample goes to exactly one worker."""

import numpy as np

from quorumsgd.data.samples import Indices
from quorumsgd.registry import SPLITS
from quorumsgd.registry.options import Positive


@SPLITS.register("iid")
def iid(count: int, workers: int, rng: np.random.Generator) -> list[Indices]:
    """Shuffles the samples and deals them out evenly."""
    return np.array_split(rng.permutation(count), workers)


@SPLITS.register("dirichlet")
def dirichlet(labels: Indices, workers: int, rng: np.random.Generator, alpha: Positive = 0.5) -> list[Indices]:
    """Divides each class in proportions drawn from Dirichlet(`alpha`). A smaller `alpha` makes workers differ more.

    A worker that would be empty gets one sample from the largest.
    """
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        cuts = np.round(np.cumsum(rng.dirichlet(np.full(workers, alpha)))[:-1] * len(members))
        owners[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
    for empty in np.flatnonzero(np.bincount(owners, minlength=workers) == 0):
        owners[rng.choice(np.flatnonzero(owners == np.bincount(owners).argmax()))] = empty
    return [np.flatnonzero(owners == rank) for rank in range(workers)]


@SPLITS.register("label_sorted")
def label_sorted(labels: Indices, workers: int, rng: np.random.Generator) -> list[Indices]:
    """Sorts the samples by label and cuts them into equal shares, so that each worker sees very few classes."""
    shuffled = rng.permutation(len(labels))
    return np.array_split(shuffled[labels[shuffled].argsort(kind="stable")], workers)
