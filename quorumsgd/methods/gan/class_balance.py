"""FeGAN's use of the workers' class counts: whom to pick, and how much weight to give."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.messages import Tensors
from quorumsgd.task import Result


@dataclass
class Ledger:
    counts: Floats  # by worker and class; all zero for a worker that has not given them
    seen: Floats  # the class totals of all picks so far
    last_round: Floats

    @classmethod
    def of(cls, state: Tensors, workers: int, classes: int) -> "Ledger":
        if state:
            return cls(**{name: tensor.numpy().copy() for name, tensor in state.items()})
        return cls(np.zeros((workers, classes)), np.zeros(classes), np.zeros(workers))

    def as_state(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array) for name, array in vars(self).items()}

    def pick(self, count: int, live: Collection[int], step: int) -> list[int]:
        """Pick again and again the holder of the least seen class who has waited longest."""
        picks: list[int] = []
        free = np.isin(np.arange(len(self.counts)), list(live))
        while len(picks) < count and (holds := (self.counts > 0) & free[:, None]).any():
            wanted = np.where(holds.any(axis=0), self.seen, np.inf).argmin()
            rank = int(np.where(holds[:, wanted], self.last_round, np.inf).argmin())
            picks.append(rank)
            free[rank], self.last_round[rank] = False, step
            self.seen += self.counts[rank]
        return picks


def kl_weights(counts: Floats, ranks: Indices, sign: int) -> Floats:
    """Return the softmax, over these ranks, of each one's divergence from the overall classes times its share."""
    total = max(1, counts.sum())
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / total
    ratios = np.divide(counts, expected, out=np.ones_like(counts), where=counts > 0)
    weights = np.exp(sign * (counts * np.log(ratios)).sum(axis=1)[ranks] / total)
    return np.asarray(weights / weights.sum())


def flaw_in_counts(result: Result) -> str | None:
    counts = result.tensors["counts"]
    if counts.min() < 0 or not counts.any() or counts.frac().any() or counts.max() > 1e12:
        return "its class counts are not whole numbers from 0 to 1e12, or are all zero"
    return None
