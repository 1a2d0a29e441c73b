"""The CPU kernels that sort a vector of adjacent columns at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from quorumsgd.aggregators.kernels.emitter import FLOATS, I64, Element, Emitter, Span, Value
from quorumsgd.aggregators.kernels.programs import CACHE_LINE
from quorumsgd.aggregators.kernels.wires import Tabled, Unrolled, Wires

Read = Callable[[Value], Value]  # returns a row's values in the present columns


@dataclass(frozen=True)
class Fixed:
    """What an unrolled program is compiled for. Without it, a program has a `block` and takes ranks as arguments."""

    n: int
    wanted: range | None  # the ranks to bring together, if a whole sort is not needed
    ranks: tuple[int, ...]


def rank_mean(e: Emitter, element: Element, fixed: Fixed | None, block: int, out_size: int, is_windowed: bool) -> None:
    """Average the ranks low..high-1 or, if `is_windowed`, the `keep` values nearest to that."""
    size = element.wide
    wires, (out,), (low, high, keep) = _start(e, size, fixed, block, addresses=1, ranks=3)
    with e.spans() as span, e.watch(size, wires.lanes) as show, e.loop(span.start, span.stop, wires.lanes) as column:
        read = partial(_read, wires, element, span, column)
        show([_fill(wires, read)])
        wires.sort()
        mean = _mean(wires, low, high)
        e.store(_nearest_mean(wires, read, mean, keep) if is_windowed else mean, out, column, out_size)


def clamped_sum(e: Emitter, element: Element, fixed: Fixed | None, block: int) -> None:
    """Sum the weighted rows in float64, and clamp that to the range of the ranks low..high-1."""
    size = element.wide
    wires, (out, weights), (low, high) = _start(e, size, fixed, block, addresses=2, ranks=2)
    b, lanes = e.b, wires.lanes
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        show([_fill(wires, partial(_read, wires, element, span, column))])
        total = e.variable(e.constant(0, 8, lanes))
        for row in wires.ranks(0, wires.n):
            e.add_product(total, e.splat(e.double_at(weights, row), lanes), e.resize(wires[row], 8))
        wires.sort()
        least, most = e.variable(wires[low]), e.variable(wires[low])
        for rank in wires.ranks(low, high):
            b.store(e.pick("<", b.load(least), wires[rank]), least)
            b.store(e.pick(">", b.load(most), wires[rank]), most)
        e.store(e.pick("<", e.pick(">", e.resize(b.load(total), size), b.load(least)), b.load(most)), out, column, size)


def _start(
    e: Emitter, size: int, fixed: Fixed | None, block: int, addresses: int, ranks: int
) -> tuple[Wires, list[Value], list[Value]]:
    """Return the wires, and the program's own arguments: so many addresses, and then so many ranks."""
    own = e.arguments(Tabled.ARGUMENTS + addresses + ranks)[Tabled.ARGUMENTS :]
    if fixed is None:
        return Tabled(e, size, block), own[:addresses], own[addresses:]
    return Unrolled(e, size, fixed.n, fixed.wanted), own[:addresses], list(fixed.ranks)


def _read(wires: Wires, element: Element, span: Span, column: Value, row: Value) -> Value:
    address = wires.e.integer_at(span.rows, row)
    wires.e.prefetch(address, column, element.size, 6 * CACHE_LINE)
    return wires.e.read(address, column, element, wires.lanes)


def _fill(wires: Wires, read: Read) -> Value:
    """Put each row on its wire. Return a vector that is NaN where a value is not finite."""
    e = wires.e
    zero = e.constant(0, wires.size, wires.lanes)
    faults = e.variable(zero)
    for row in wires.ranks(0, wires.n):
        wires[row] = value = read(row)
        e.add_product(faults, value, zero)
    return e.b.load(faults)


def _mean(wires: Wires, low: Value, high: Value) -> Value:
    e, b, lanes = wires.e, wires.e.b, wires.lanes
    count, shrink = e.offset(high, low, -1), FLOATS[8](1)
    if wires.size == 8:  # a power of two is exact, and keeps the sum from overflowing
        bits = b.sub(I64(64), b.ctlz(e.offset(count, -1), ir.IntType(1)(0)))
        shrink = b.fdiv(shrink, b.sitofp(b.shl(I64(1), bits), FLOATS[8]))
    total = e.variable(e.constant(-0.0, 8, lanes))
    for rank in wires.ranks(low, high):
        b.store(b.fadd(b.load(total), b.fmul(e.resize(wires[rank], 8), e.splat(shrink, lanes))), total)
    return b.fdiv(b.load(total), e.splat(b.fmul(b.sitofp(count, FLOATS[8]), shrink), lanes))


def _nearest_mean(wires: Wires, read: Read, centre: Value, keep: Value) -> Value:
    """Average the `keep` values nearest to the centre: a window of the sorted column, slid up while that helps.

    The first `keep` wires hold the window, where a value that enters takes the place of the one that leaves.
    """
    e, b = wires.e, wires.e.b
    tied = e.variable(ir.VectorType(ir.IntType(1), wires.lanes)(None))
    for lowest, beyond, place in wires.slides(keep):
        leaving, entering = wires[lowest], wires[beyond]
        below, above = b.fsub(centre, e.resize(leaving, 8)), b.fsub(e.resize(entering, 8), centre)
        wires[place] = b.select(b.fcmp_ordered(">", below, above), entering, wires[place])
        is_tie = b.and_(b.fcmp_ordered("==", below, above), b.fcmp_ordered("!=", leaving, entering))
        b.store(b.or_(b.load(tied), is_tie), tied)
    mean = e.variable(_mean(wires, 0, keep))
    with b.if_then(e.any_lane(b.load(tied)), likely=False):
        b.store(b.select(b.load(tied), _nearest_mean_by_row(wires, read, centre, keep), b.load(mean)), mean)
    return b.load(mean)


def _nearest_mean_by_row(wires: Wires, read: Read, centre: Value, keep: Value) -> Value:
    """Settle a tie between the window's two ends in favour of the earlier row."""
    e, b, lanes = wires.e, wires.e.b, wires.lanes
    zero, one = e.constant(0, 8, lanes), e.constant(1, 8, lanes)
    count = e.splat(b.sitofp(e.offset(0, keep), FLOATS[8]), lanes)
    radius, total, places = e.variable(zero), e.variable(zero), e.variable(count)
    for rank in wires.ranks(0, keep):
        b.store(e.pick(">", b.load(radius), e.magnitude(b.fsub(e.resize(wires[rank], 8), centre))), radius)
    for comparison in ("<", "=="):  # all that lie inside, then those on the edge while places remain
        with e.loop(0, wires.n) as row:
            value = e.resize(read(row), 8)
            taken = b.fcmp_ordered(comparison, e.magnitude(b.fsub(value, centre)), b.load(radius))
            taken = b.and_(taken, b.fcmp_ordered(">", b.load(places), zero))
            b.store(b.fadd(b.load(total), b.select(taken, value, zero)), total)
            b.store(b.fsub(b.load(places), b.select(taken, one, zero)), places)
    return b.fdiv(b.load(total), count)
