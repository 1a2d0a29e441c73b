"""How the shards add up a rule's sums: each gives its part to the first, and all get the same total."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.link.columns import overlap, width_of
from quorumsgd.ps.shards.orders import ShardLost


class Abandoned(ShardLost):
    def __init__(self) -> None:
        super().__init__("a shard has not given its part of a sum")


class Adder:
    """It runs in the first shard, where a thread for each shard waits in `total`."""

    def __init__(self, shards: int) -> None:
        self._shards, self._changed = shards, threading.Condition()
        self._order: int | None = None
        self._parts: dict[int, Floats] = {}
        self._sums_made, self._total = 0, np.zeros(0)

    def serve(self, order: int | None) -> None:
        """Add up for the order with this number, or for none. Whoever still waits is let go."""
        with self._changed:
            self._order, self._parts = order, {}
            self._changed.notify_all()

    def total(self, order: int, owner: int, part: Floats) -> Floats:
        with self._changed:
            made = self._sums_made
            if order == self._order:
                self._parts[owner] = part
            if len(self._parts) == self._shards:
                self._total = np.sum([self._parts[each] for each in range(self._shards)], axis=0)
                self._sums_made, self._parts = made + 1, {}
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._sums_made > made or order != self._order)
            if self._sums_made == made:
                raise Abandoned
            return self._total.copy()


@dataclass(frozen=True)
class Stripes:
    """The `Slices` of shards, each of which holds one run of the columns."""

    d: int
    own: slice
    add_up: Callable[[Floats], Floats]

    def sum(self, part: Floats) -> Floats:
        return self.add_up(np.ascontiguousarray(part, np.float64))

    def places(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        places = columns - self.own.start
        is_here = (places >= 0) & (places < width_of(self.own))
        return is_here, places.where(is_here, 0)

    def within(self, columns: slice) -> tuple[slice, "Stripes"]:
        return overlap(columns, self.own), replace(self, d=width_of(columns), own=overlap(self.own, columns))
