"""Finds the k-th largest size in each long row in one read, on the CPU.

A sample gives two bounds that almost surely enclose it. A pass counts the sizes beyond them and collects the few
between, among which numpy then selects.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.aggregators.kernels.emitter import I64, Element, Emitter, Value
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.kernels.programs import CACHE_LINE, PIECE

FEWEST_COLUMNS = 1 << 14  # with fewer, a selection among all is as fast
DEVIATIONS = 4  # of the k-th largest's rank in the sample, on either side
COUNTS = ("above_high", "from_high", "from_low", "between")


@dataclass(frozen=True)
class Bracket:
    """For each row: two bounds, the COUNTS of its sizes, and room for those that lie strictly between."""

    bounds: NDArray[np.floating]
    counts: NDArray[np.int64]
    between: NDArray[np.floating]

    @classmethod
    def around(cls, k: int, matrix: Tensor, take: Indices, layers: list[slice], dtype: torch.dtype) -> "Bracket":
        widths = np.array([at.stop - at.start for at in layers])
        total, ends = int(widths.sum()), widths.cumsum()
        count = int(total ** (2 / 3) / 2)
        places = np.sort(np.random.default_rng(0).integers(total, size=count))  # a stride could follow a layer's shape
        columns = places + ([at.stop for at in layers] - ends)[ends.searchsorted(places, side="right")]
        sample = matrix.gather(1, torch.from_numpy(columns).expand(len(matrix), -1)).to(dtype).numpy()[take]
        share = 1 - k / total
        margin = DEVIATIONS * math.sqrt(count * share * (1 - share)) + DEVIATIONS
        ranks = np.clip([share * count - margin, share * count + margin], 0, count - 1).astype(int)
        bounds = np.ascontiguousarray(np.sort(np.abs(sample))[:, ranks])
        between = np.empty((len(take), int(4 * margin / count * total)), bounds.dtype)
        return cls(bounds, np.zeros((len(take), len(COUNTS)), np.int64), between)

    def arguments(self) -> list[int]:
        return [*self.between.shape, *(array.ctypes.data for array in (self.bounds, self.counts, self.between))]

    def above_kth_largest(self, row: int, k: int) -> float:
        """Return the next number above it. It is NaN if the bounds have missed it, or if it may be the largest."""
        above_high, from_high, from_low, between = self.counts[row]
        if not 0 < above_high < k <= from_low or between > self.between.shape[1]:
            return math.nan
        size, high = self.bounds[row]
        if k <= from_high:
            size = high
        elif (place := from_high + between - k) >= 0:
            size = np.partition(self.between[row, :between], place)[place]
        return float(np.nextafter(size, size.dtype.type(np.inf)))


def fill_bracket(e: Emitter, element: Element) -> None:
    """Add to a `Bracket`. The zeros in the tail do no harm, since ranks count from the largest."""
    n, room, bounds, counts, between = e.arguments(5)
    b, size, lanes = e.b, element.wide, e.machine.vector_bytes // element.wide
    collected = e.scratch((PIECE + lanes) * size)
    with e.spans() as span, e.loop(0, n) as index, e.pieces(span, PIECE) as (start, stop):
        row = e.integer_at(span.rows, index)
        low, high = (e.broadcast(bounds, e.offset(side, index, 2), size, lanes) for side in range(2))
        cells = {name: e.variable(I64(0)) for name in COUNTS}
        with e.loop(start, stop, lanes) as column:
            e.prefetch(row, column, element.size, 32 * CACHE_LINE)
            sizes = e.magnitude(e.read(row, column, element, lanes))
            is_between = b.and_(b.fcmp_ordered(">", sizes, low), b.fcmp_ordered("<", sizes, high))
            e.store(e.packed(sizes, is_between), collected, b.load(cells["between"]), size)
            beyond = [b.fcmp_ordered(sign, sizes, bound) for sign, bound in ((">", high), (">=", high), (">=", low))]
            for cell, mask in zip(cells.values(), [*beyond, is_between], strict=True):
                b.store(b.add(b.load(cell), e.count_lanes(mask)), cell)
        before: dict[str, Value] = {}
        for place, (name, cell) in enumerate(cells.items()):
            total = e.pointer(counts, e.offset(place, index, len(COUNTS)), 8, I64)
            before[name] = b.atomic_rmw("add", total, b.load(cell), "monotonic")
        count = b.load(cells["between"])
        with b.if_then(b.icmp_signed("<=", b.add(before["between"], count), room)):
            e.copy(
                e.offset(between, e.offset(before["between"], index, room), size), collected, e.offset(0, count, size)
            )
