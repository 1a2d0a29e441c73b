"""The Triton programs that sort columns: each thread runs a sorting network on its own.

A network has a fixed number of wires, and those beyond n hold +Inf. So n and the ranks are plain arguments. LAYERS
gives, for each layer of the network, the wire with which each wire is compared.
"""

import triton
import triton.language as tl

from quorumsgd.aggregators.kernels.triton_rows import clear_if_any, tile_columns


@triton.jit(do_not_specialize=["n", "d", "low", "high", "keep"], do_not_specialize_on_alignment=["matrix"])
def rank_mean(
    matrix,
    offsets,
    out,
    finite,
    n,
    d: tl.int64,
    low,
    high,
    keep,
    WINDOWED: tl.constexpr,
    LAYERS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Average ranks low..high-1 or, if WINDOWED, the `keep` values nearest to that."""
    column = tile_columns(tl.program_id(0), COLUMNS)
    ranked = _sorted_rows(matrix, offsets, finite, n, column, d, LAYERS)
    total, shrink = tl.zeros((COLUMNS,), tl.float64), _shrink(high - low)
    for rank in tl.static_range(len(ranked)):
        if (low <= rank) & (rank < high):
            total = tl.fma(ranked[rank].to(tl.float64), shrink, total)
    mean = total / (shrink * (high - low))
    if WINDOWED:
        mean = _nearest_mean(matrix, offsets, n, column, d, mean, _radius(ranked, mean, keep), keep)
    tl.store(out + column, mean, mask=column < d)


@triton.jit(do_not_specialize=["n", "d", "trim"], do_not_specialize_on_alignment=["matrix"])
def clamped_sum(
    matrix, offsets, out, finite, n, d: tl.int64, weights, trim, LAYERS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Sum the weighted rows in float64, and clamp that to ranks trim..n-1-trim."""
    column = tile_columns(tl.program_id(0), COLUMNS)
    ranked = _sorted_rows(matrix, offsets, finite, n, column, d, LAYERS)
    least, most = ranked[0], ranked[0]
    for rank in tl.static_range(1, len(ranked)):
        least = tl.where(rank == trim, ranked[rank], least)
        most = tl.where(rank == n - 1 - trim, ranked[rank], most)
    total = tl.zeros((COLUMNS,), tl.float64)
    for row in range(n):
        total = tl.fma(_doubles(matrix, offsets, row, column, d), tl.load(weights + row), total)
    tl.store(out + column, tl.minimum(tl.maximum(total.to(least.dtype), least), most), mask=column < d)


@triton.jit
def _sorted_rows(matrix, offsets, finite, n, column, d, LAYERS: tl.constexpr):
    """`offsets` has an entry for each wire."""
    wires = ()
    faults = tl.zeros(column.shape, matrix.dtype.element_ty)
    for row in tl.static_range(len(LAYERS[0])):
        values = tl.load(matrix + tl.load(offsets + row) + column, mask=(column < d) & (row < n), other=0)
        faults += values * 0  # NaN and Inf times zero are NaN
        wires += (tl.where(row < n, values, float("inf")),)
    clear_if_any(finite, faults != 0)
    for layer in tl.static_range(len(LAYERS)):
        wires = _compared(wires, LAYERS[layer])
    return wires


@triton.jit
def _compared(wires, PARTNERS: tl.constexpr):
    """It takes a whole layer, since the time to compile grows with the number of calls times their arguments."""
    updated = ()
    for wire in tl.static_range(len(wires)):
        if PARTNERS[wire] > wire:
            updated += (tl.minimum(wires[wire], wires[PARTNERS[wire]]),)
        elif PARTNERS[wire] < wire:
            updated += (tl.maximum(wires[PARTNERS[wire]], wires[wire]),)
        else:
            updated += (wires[wire],)
    return updated


@triton.jit
def _doubles(matrix, offsets, row, column, d):
    """Read a row once more, from the cache: the registers are taken by the wires."""
    return tl.load(matrix + tl.load(offsets + row) + column, mask=column < d, other=0).to(tl.float64)


@triton.jit
def _shrink(count):
    """Return an exact factor that keeps a float64 sum of so many terms from overflowing."""
    return tl.where(count > 1, 1 / 64, 1.0).to(tl.float64)


@triton.jit
def _radius(ranked, centre, keep):
    """The nearest values are a window of the sorted column: the one whose further end is nearest. Return how near."""
    ends = ranked
    for bit in tl.static_range(6):  # registers have no index, so the ends move down by each bit of keep - 1 in turn
        ends = _moved_down(ends, 1 << bit, (keep - 1) >> bit & 1 == 1)
    radius = tl.full(centre.shape, float("inf"), tl.float64)
    for first in tl.static_range(len(ranked)):
        radius = tl.minimum(radius, tl.maximum(centre - ranked[first], ends[first] - centre))
    return radius


@triton.jit
def _moved_down(wires, PLACES: tl.constexpr, condition):
    moved = ()
    for wire in tl.static_range(len(wires)):
        if wire + PLACES < len(wires):
            moved += (tl.where(condition, wires[wire + PLACES], wires[wire]),)
        else:
            moved += (tl.where(condition, float("inf"), wires[wire]),)
    return moved


@triton.jit
def _nearest_mean(matrix, offsets, n, column, d, centre, radius, keep):
    """Average the `keep` values within the radius. Of those on its rim, the earlier rows count."""
    places_on_rim = tl.zeros(centre.shape, tl.int32) + keep
    for row in range(n):
        places_on_rim -= (tl.abs(_doubles(matrix, offsets, row, column, d) - centre) < radius).to(tl.int32)
    total, shrink = tl.zeros_like(centre), _shrink(keep)
    for row in range(n):
        values = _doubles(matrix, offsets, row, column, d)
        gap = tl.abs(values - centre)
        stays = (gap < radius) | ((gap == radius) & (places_on_rim > 0))
        total = tl.fma(tl.where(stays, values, 0), shrink, total)
        places_on_rim -= (gap == radius).to(tl.int32)
    return total / (shrink * keep)
