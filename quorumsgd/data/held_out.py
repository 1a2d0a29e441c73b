"""The samples that a site keeps from training, to score models on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quorumsgd.data.samples import Batch, Indices, Samples, in_order, unaugmented

TEST, VALIDATION = "test", "validation"
SHARE_FOR_A_VOTE, MOST_FOR_A_VOTE = 0.1, 1000  # of a site's samples, where it has no others to vote on


class HeldOut(NamedTuple):
    samples: Samples
    indices: Indices

    def batches(self, size: int) -> Iterator[Batch]:
        """In a mixed order, so that the batches of a sorted file are alike."""
        mixed = np.random.default_rng(0).permutation(self.indices)
        return in_order(unaugmented(self.samples), mixed, size)


def split_off(indices: Indices, count: int, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Return the rest, and so many at random. Both keep their order, and at least one is left."""
    is_taken = np.zeros(len(indices), bool)
    is_taken[rng.permutation(len(indices))[: min(count, len(indices) - 1)]] = True
    return indices[~is_taken], indices[is_taken]
