"""Where the pieces of the workers' rows go: into a matrix, or into a mean that keeps none of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.hardware.devices import copy_into
from quorumsgd.link.columns import width_of
from quorumsgd.messages import ROW, Failure
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.reply_checks import non_finite
from quorumsgd.ps.shards.traces import Projection, Trace
from quorumsgd.task import Result

WINDOW = 3  # pieces by which one worker may be ahead of another


class Sink:
    def __init__(self, pieces: Sequence[slice]) -> None:
        self.pieces = pieces
        self.overflows: dict[int, Failure] = {}  # by shard

    def has_room(self, piece: int) -> bool:
        return True

    def add(self, shard: int, piece: int, row: Tensor) -> None:
        if problem := non_finite(Result({ROW: row})):
            self.overflows[shard] = Failure("rejected", problem, overflow=True)
            self.spoil()
        else:
            self._take(shard, piece, row)

    def spoil(self) -> None:
        """Some row will not come whole."""

    def _take(self, shard: int, piece: int, row: Tensor) -> None:
        raise NotImplementedError


class IntoMatrix(Sink):
    def __init__(self, pieces: Sequence[slice], gathered: Gathered) -> None:
        super().__init__(pieces)
        self._gathered = gathered

    def _take(self, shard: int, piece: int, row: Tensor) -> None:
        copy_into(self._gathered.tensors_of(shard)[ROW][self.pieces[piece]], row)


@dataclass
class RunningMean(Sink):
    """Each piece is summed by the pass that sums whole rows, so the mean has the same bits in any order of arrival."""

    pieces: Sequence[slice]
    shards: Sequence[int]  # in rising order
    shares: Floats
    window: Tensor  # room for `WINDOW` pieces of each row
    projection: Projection | None  # if the rows may be audited
    on_piece: Callable[[int, Tensor], None]  # gets each piece of the mean

    def __post_init__(self) -> None:
        super().__init__(self.pieces)
        self.mean = self.window.new_empty(self.pieces[-1].stop)
        self.traces = {shard: Trace(self.projection) for shard in self.shards} if self.projection else {}
        self.squares = np.zeros(len(self.shards))  # of the rows' lengths, for the audits
        self.distances_and_dots = np.zeros((2, len(self.shards)))  # to the mean, for the tallies where there are none
        self._places = {shard: place for place, shard in enumerate(self.shards)}
        self._arrived: Counter[int] = Counter()
        self._summed, self._is_spoiled = 0, False

    def has_room(self, piece: int) -> bool:
        return self._is_spoiled or piece < self._summed + WINDOW

    def spoil(self) -> None:
        """The other rows are still checked, so that one more try is enough."""
        self._is_spoiled = True

    def _take(self, shard: int, piece: int, row: Tensor) -> None:
        if self._is_spoiled:
            return
        if self.traces:
            self.traces[shard].add(row.to(self.mean.dtype))
        copy_into(self._block(piece)[self._places[shard]], row)
        self._arrived[piece] += 1
        if self._arrived[piece] == len(self.shards):
            self._sum(piece)

    @torch.no_grad()
    def _sum(self, piece: int) -> None:
        rows = Rows.of(self._block(piece), checked=True)
        mean = self.mean[self.pieces[piece]].copy_(rows.weighted_sum(self.shares))
        if self.traces:
            self.squares += rows.distances_to(None)
        else:
            self.distances_and_dots += rows.distances_and_dots(mean)
        self._summed += 1
        self.on_piece(piece, mean)

    def _block(self, piece: int) -> Tensor:
        first = piece % WINDOW * len(self.shards)
        return self.window[first : first + len(self.shards), : width_of(self.pieces[piece])]
