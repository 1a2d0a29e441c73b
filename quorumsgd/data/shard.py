"""One worker's share of the training data, as a numbered sequence of batches."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from quorumsgd.data.class_balance import ClassBalance
from quorumsgd.data.held_out import HeldOut
from quorumsgd.data.samples import Batch, Indices, Samples
from quorumsgd.streams import derive_seed, numpy_stream


@dataclass
class Shard:
    """Batches are cut from one endless sequence of epochs, each shuffled anew, so any batch follows from its number."""

    samples: Samples
    indices: Indices
    size: int
    seed: int
    rank: int
    alter: Callable[[Batch, Indices, int], Batch] | None = None  # a data attack; it also gets the batch's number
    loaded_ahead: Callable[[int], Batch] | None = None  # has the same batches as `load`, sooner
    balance: ClassBalance | None = None  # draws the batches, in place of epochs
    log_prior: Tensor | None = None  # of the classes in its batches, which training adds to the logits
    clean: "Shard | None" = None  # what a poisoned shard was made from
    poisoned_steps: Container[int] = ()
    held_out: Mapping[str, HeldOut] = field(default_factory=dict)  # by part; they are not among `indices`
    _order: tuple[int, Indices] | None = field(default=None, init=False)

    def at(self, step: int) -> "Shard":
        return self if self.clean is None or step in self.poisoned_steps else self.clean

    def batch(self, number: int) -> Batch:
        """Return the batch with this number, from 0."""
        return (self.loaded_ahead or self.load)(number)

    def load(self, number: int) -> Batch:
        return self.fetch(self.batch_indices(number), number)

    def fetch(self, indices: Indices, number: int) -> Batch:
        """Return these samples, with the augmentation of the batch with this number."""
        batch = self.samples.batch(indices, derive_seed(self.seed, "augment", self.rank, number))
        return batch if self.alter is None else self.alter(batch, indices, number)

    def without_prior(self) -> "Shard":
        """Return the shard for an attack that changes labels, after which the prior no longer holds."""
        return self if self.log_prior is None else replace(self, log_prior=self.log_prior * 0)

    def dropout_seed(self, number: int) -> int:
        return derive_seed(self.seed, "dropout", self.rank, number)

    def batch_indices(self, number: int) -> Indices:
        if self.balance is not None:
            return self.balance.draw(self.size, numpy_stream(self.seed, "balance", self.rank, number))
        epoch, start = divmod(number * self.size, len(self.indices))
        epochs = range(epoch, epoch + (start + self.size - 1) // len(self.indices) + 1)
        orders = [self._shuffled(each) for each in epochs]
        return (orders[0] if len(orders) == 1 else np.concatenate(orders))[start : start + self.size]

    def _shuffled(self, epoch: int) -> Indices:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, numpy_stream(self.seed, "batch", self.rank, epoch).permutation(self.indices)
        return self._order[1]
