"""Batches that are drawn by class, toward equal classes or a prior, and what that leaves to add to the logits."""

import math

import numpy as np
import torch
from torch import Tensor

from quorumsgd.data.class_prior import ClassPrior
from quorumsgd.data.samples import Indices

CLASS_CAP = 30  # a class with fewer samples is drawn less often, since the model would learn those few by heart
ABSENT = math.log(1e-9)  # the log prior of a class that a worker lacks
TICKETS_PER_SAMPLE = 4096  # under a prior, whose caps are no whole numbers


class ClassBalance:
    """Each class is drawn in proportion to its count, up to a cap: CLASS_CAP, or under a prior that on average."""

    def __init__(self, indices: Indices, labels: Indices, classes: int, prior: ClassPrior | None = None) -> None:
        """`labels` has the class of each of `indices`."""
        self._by_class = indices[labels.argsort(kind="stable")]
        self._counts = np.bincount(labels, minlength=classes)
        self._starts = self._counts.cumsum() - self._counts
        if prior is None:
            tickets = np.minimum(self._counts, CLASS_CAP)
            odds = tickets / tickets.sum()
        else:
            shares = np.array(prior.shares)
            capped = np.minimum(self._counts, CLASS_CAP * classes * shares)
            tickets = np.ceil(capped * TICKETS_PER_SAMPLE).astype(np.int64)
            # Classes that meet nowhere are told apart only if workers also push down the classes that they lack.
            odds = (1 - prior.apart) * tickets / tickets.sum() / shares + prior.apart
        self._ends = tickets.cumsum()
        self.log_prior = torch.from_numpy(odds).log().clamp(min=ABSENT).float()

    def draw(self, size: int, rng: np.random.Generator) -> Indices:
        """Draw a stratified batch: each class has its share of `size`, rounded up or down at random."""
        tickets = int(self._ends[-1])
        evenly_spaced = (np.arange(size) * tickets + rng.integers(tickets)) // size
        labels = rng.permutation(self._ends.searchsorted(evenly_spaced, side="right"))
        return np.asarray(self._by_class[self._starts[labels] + rng.integers(self._counts[labels])])


def with_prior(outputs: Tensor, log_prior: Tensor) -> Tensor:
    """Turn logits or log-probabilities under equal classes into log-probabilities under a worker's prior.

    Source: Menon et al. 2021, "Long-tail learning via logit adjustment", arxiv.org/abs/2007.07314.
    """
    unused_outputs = outputs.shape[1] - len(log_prior)
    return (outputs + torch.nn.functional.pad(log_prior, (0, unused_outputs), value=ABSENT)).log_softmax(dim=1)
