"""The CPU kernels, as programs that emit vector code. Sizes are bytes per element."""

from functools import partial, reduce
from itertools import product

from quorumsgd.aggregators.kernels.emitter import Emitter, Value
from quorumsgd.aggregators.kernels.network import Comparator, comparators

PIECE = 1024  # columns that stay in cache while all pairs visit them, and the longest float32 sum
CHAINS = 4  # independent sums, to hide the latency of an addition
CACHE_LINE = 64


def rank_mean(e: Emitter, size: int, out_size: int, n: int, low: int, high: int, keep: int | None) -> None:
    """Run a sorting network on a vector of adjacent columns at a time."""
    (out,) = e.arguments(1)
    lanes = e.machine.vector_bytes // size
    network = comparators(n, range(low, high) if keep is None else None)
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        values = _column_of_all_rows(e, span.rows, n, column, size)
        show(values)
        wires = _sorted(e, values, network)
        mean = _mean(e, wires[low:high], size)
        if keep is not None:
            mean = _nearest_mean(e, span.rows, column, size, wires, mean, keep)
        e.store(mean, out, column, out_size)


def clamped_sum(e: Emitter, size: int, n: int, trim: int) -> None:
    """Sum the weighted rows in float64, and clamp that to the range of the ranks trim..n-1-trim."""
    out, weights = e.arguments(2)
    lanes = e.machine.vector_bytes // size
    network = comparators(n, range(trim, n - trim))
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        values = _column_of_all_rows(e, span.rows, n, column, size)
        show(values)
        total = e.variable(e.constant(0, 8, lanes))
        for index, value in enumerate(values):
            e.add_product(total, e.splat(e.double_at(weights, index), lanes), e.resize(value, 8))
        middle = _sorted(e, values, network)[trim : n - trim]
        low, high = (reduce(partial(e.pick, comparison), middle) for comparison in "<>")
        e.store(e.pick("<", e.pick(">", e.resize(e.b.load(total), size), low), high), out, column, size)


def variances(e: Emitter, size: int) -> None:
    """Take each column's variance over the scaled rows. They are seen from the first, so that no offset cancels."""
    out, n, scales, share = e.arguments(4)  # `share` points to 1 / n
    b, lanes = e.b, e.machine.vector_bytes // size
    zero = e.constant(0, size, lanes)

    def factor(address: Value, index: Value) -> Value:
        return e.splat(b.extract_element(e.load(address, index, size, 1), n.type(0)), lanes)

    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        origin = b.fmul(e.load(e.integer_at(span.rows, 0), column, size, lanes), factor(scales, 0))
        total, squares = e.variable(zero), e.variable(zero)
        with e.loop(0, n) as index:
            row = e.integer_at(span.rows, index)
            e.prefetch(row, column, size, 6 * CACHE_LINE)
            offset = b.fsub(b.fmul(e.load(row, column, size, lanes), factor(scales, index)), origin)
            b.store(b.fadd(b.load(total), offset), total)
            e.add_product(squares, offset, offset)
        mean, mean_square = (b.fmul(b.load(cell), factor(share, 0)) for cell in (total, squares))
        variance = b.fsub(mean_square, b.fmul(mean, mean))
        show([variance])
        e.store(e.pick(">", variance, zero), out, column, size)


def _column_of_all_rows(e: Emitter, table: Value, n: int, column: Value, size: int) -> list[Value]:
    rows = [e.integer_at(table, index) for index in range(n)]
    for row in rows:
        e.prefetch(row, column, size, 6 * CACHE_LINE)
    return [e.load(row, column, size, e.machine.vector_bytes // size) for row in rows]


def _sorted(e: Emitter, values: list[Value], network: tuple[Comparator, ...]) -> list[Value]:
    wires = list(values)
    for a, b in network:
        wires[a], wires[b] = e.pick("<", wires[a], wires[b]), e.pick(">", wires[a], wires[b])
    return wires


def _mean(e: Emitter, vectors: list[Value], size: int) -> Value:
    doubles = [e.resize(vector, 8) for vector in vectors]
    count, lanes = len(doubles), doubles[0].type.count
    shrink = 0.5 ** (count - 1).bit_length() if size == 8 else 1  # exact, and keeps a float64 sum from overflowing
    total = reduce(e.b.fadd, [e.b.fmul(double, e.constant(shrink, 8, lanes)) for double in doubles])
    return e.b.fdiv(total, e.constant(count * shrink, 8, lanes))


def _nearest_mean(
    e: Emitter, rows: Value, column: Value, size: int, ranked: list[Value], centre: Value, keep: int
) -> Value:
    """Average the `keep` values nearest to the centre: a window of the sorted column, slid up while that helps."""
    b, window, ties = e.b, ranked[:keep], []
    for first, (leaving, entering) in enumerate(zip(ranked, ranked[keep:], strict=False)):
        below, above = b.fsub(centre, e.resize(leaving, 8)), b.fsub(e.resize(entering, 8), centre)
        window[first % keep] = b.select(b.fcmp_ordered(">", below, above), entering, window[first % keep])
        ties.append(b.and_(b.fcmp_ordered("==", below, above), b.fcmp_ordered("!=", leaving, entering)))
    mean = e.variable(_mean(e, window, size))
    if ties:
        tied = reduce(b.or_, ties)
        with b.if_then(e.any_lane(tied), likely=False):
            by_row = _nearest_mean_by_row(e, rows, len(ranked), column, size, window, centre)
            b.store(b.select(tied, by_row, b.load(mean)), mean)
    return b.load(mean)


def _nearest_mean_by_row(
    e: Emitter, rows: Value, n: int, column: Value, size: int, window: list[Value], centre: Value
) -> Value:
    """Settle a tie between the window's two ends in favour of the earlier row."""
    b, lanes = e.b, centre.type.count
    zero, one, count = (e.constant(number, 8, lanes) for number in (0, 1, len(window)))
    radius = reduce(partial(e.pick, ">"), [e.magnitude(b.fsub(e.resize(value, 8), centre)) for value in window])
    total, places = e.variable(zero), e.variable(count)
    for comparison in ("<", "=="):  # all that lie inside, then those on the edge while places remain
        with e.loop(0, n) as index:
            value = e.resize(e.load(e.integer_at(rows, index), column, size, lanes), 8)
            taken = b.fcmp_ordered(comparison, e.magnitude(b.fsub(value, centre)), radius)
            taken = b.and_(taken, b.fcmp_ordered(">", b.load(places), zero))
            b.store(b.fadd(b.load(total), b.select(taken, value, zero)), total)
            b.store(b.fsub(b.load(places), b.select(taken, one, zero)), places)
    return b.fdiv(b.load(total), count)


def mix(e: Emitter, size: int, out_size: int, group: int) -> None:
    """Make each output row a float64 sum of `terms` weighted rows, which are read `group` at a time."""
    out, out_pitch, outputs, terms, sources, weights = e.arguments(6)
    b, lanes = e.b, e.machine.vector_bytes // 4
    partial_sums = e.scratch(PIECE * 8)
    with (
        e.spans() as span,
        e.watch(8, lanes) as show,
        e.pieces(span, PIECE) as (start, stop),
        e.loop(0, outputs) as output,
        e.loop(0, terms, group) as first,
    ):
        cells = [e.offset(e.offset(first, member), output, terms) for member in range(group)]
        rows = [e.integer_at(span.rows, e.integer_at(sources, cell)) for cell in cells]
        factors = [e.resize(e.splat(e.double_at(weights, cell), lanes), 8) for cell in cells]
        is_later, is_last = (
            b.icmp_signed("!=", first, first.type(0)),
            b.icmp_signed("==", e.offset(first, group), terms),
        )
        with e.loop(start, stop, lanes) as column:
            total = e.variable(e.constant(0, 8, lanes))
            with b.if_then(is_later):
                b.store(e.load(partial_sums, b.sub(column, start), 8, lanes), total)
            for row, factor in zip(rows, factors, strict=True):
                e.prefetch(row, column, size, 12 * CACHE_LINE)
                e.add_product(total, factor, e.resize(e.load(row, column, size, lanes), 8))
            with b.if_else(is_last) as (finished, unfinished):
                with finished:
                    show([b.load(total)])
                    e.store(b.load(total), e.offset(out, output, out_pitch), column, out_size)
                with unfinished:
                    e.store(b.load(total), partial_sums, b.sub(column, start), 8)


def dense_mix(e: Emitter, size: int, sum_size: int) -> None:
    """Multiply a dense matrix of weights with the rows, a tile of outputs at a time, and store the sums as they are."""
    out, out_pitch, outputs, inputs, weights = e.arguments(5)
    b, lanes, tile = e.b, e.machine.vector_bytes // sum_size, e.machine.tile**2 // 2
    with (
        e.spans() as span,
        e.watch(sum_size, lanes) as show,
        e.loop(span.start, span.stop, 2 * lanes) as column,
        e.loop(0, outputs, tile) as first,
    ):
        columns = [column, e.offset(column, lanes)]
        targets = [e.least(e.offset(first, step), e.offset(outputs, -1)) for step in range(tile)]
        sums = [[e.variable(e.constant(0, sum_size, lanes)) for _ in columns] for _ in targets]
        with e.loop(0, inputs) as source:
            row = e.integer_at(span.rows, source)
            values = [e.resize(e.load(row, at, size, lanes), sum_size) for at in columns]
            for at in columns:
                e.prefetch(row, at, size, 4 * CACHE_LINE)
            for target, cells in zip(targets, sums, strict=True):
                weight = b.extract_element(
                    e.load(weights, e.offset(source, target, inputs), sum_size, 1), first.type(0)
                )
                for cell, value in zip(cells, values, strict=True):
                    e.add_product(cell, e.splat(weight, lanes), value)
        show([b.load(cell) for cells in sums for cell in cells])
        for target, cells in zip(targets, sums, strict=True):
            for at, cell in zip(columns, cells, strict=True):
                e.store(b.load(cell), e.offset(out, target, out_pitch), at, sum_size)


def pair_sums(e: Emitter, size: int, sum_size: int, term: str) -> None:
    """Sum a term over the columns for each pair of rows i <= j, a square tile of pairs at a time.

    The term is "distance", "scaled" for the distance after each row is multiplied by its scale, "rescaled" for that
    with each column multiplied by its own too, "product", or "centred" for the product after row `centre` is taken
    from both. The columns' scales are one more row in the table, after the others.
    """
    out, n, centre, scales = e.arguments(4)  # n is a multiple of the tile
    b, tile, lanes = e.b, e.machine.tile, e.machine.vector_bytes // sum_size
    with e.spans() as span, e.pieces(span, PIECE) as (start, stop), e.loop(0, n, tile) as i, e.loop(i, n, tile) as j:
        indices = [e.offset(corner, step) for corner in (i, j) for step in range(tile)]
        rows = [e.integer_at(span.rows, index) for index in indices]
        # A row's next piece is fetched from memory once, on the diagonal. Other tiles find this piece in the cache.
        ahead = b.select(b.icmp_signed("==", i, j), i.type(PIECE * size), i.type(8 * CACHE_LINE))
        origin = e.integer_at(span.rows, centre)
        column_scales = e.integer_at(span.rows, n) if term == "rescaled" else None
        if term in ("scaled", "rescaled"):
            stretches = [e.resize(e.splat(e.double_at(scales, index), lanes), sum_size) for index in indices]
        pairs = product(range(tile), range(tile, 2 * tile))
        sums = {pair: e.variable(e.constant(0, sum_size, lanes)) for pair in pairs}
        with e.loop(start, stop, lanes) as column:
            for row in rows[tile:]:
                e.prefetch(row, column, size, ahead)
            values = [e.resize(e.load(row, column, size, lanes), sum_size) for row in rows]
            if term == "centred":
                shift = e.resize(e.load(origin, column, size, lanes), sum_size)
                values = [b.fsub(value, shift) for value in values]
            elif term in ("scaled", "rescaled"):
                values = [b.fmul(value, stretch) for value, stretch in zip(values, stretches, strict=True)]
            if term == "rescaled":
                widening = e.resize(e.load(column_scales, column, size, lanes), sum_size)
                values = [b.fmul(value, widening) for value in values]
            for (p, q), cell in sums.items():
                if term in ("distance", "scaled", "rescaled"):
                    gap = b.fsub(values[p], values[q])
                    e.add_product(cell, gap, gap)
                else:
                    e.add_product(cell, values[p], values[q])
        for (p, q), cell in sums.items():
            line = e.offset(indices[p], span.index, n)
            e.add_lanes_to(out, e.offset(indices[q], line, n), b.load(cell))


def row_sums(e: Emitter, size: int, point_size: int, term: str) -> None:
    """Sum a term over the columns for each row in float64: "norm", or "distance" or "product" with a point.

    "distance product" has both, and the products follow the distances. The point is one more row in the table.
    """
    out, n = e.arguments(2)  # n is a multiple of CHAINS
    lanes = e.machine.vector_bytes // 8
    with e.spans() as span, e.pieces(span, 16 * PIECE) as (start, stop), e.loop(0, n, CHAINS) as first:
        indices = [e.offset(first, step) for step in range(CHAINS)]
        rows = [e.integer_at(span.rows, index) for index in indices]
        point = None if term == "norm" else e.integer_at(span.rows, n)
        sums = {each: [e.variable(e.constant(0, 8, lanes)) for _ in rows] for each in term.split()}
        with e.loop(start, stop, lanes) as column:
            other = None if point is None else e.resize(e.load(point, column, point_size, lanes), 8)
            for chain, row in enumerate(rows):
                e.prefetch(row, column, size, 16 * CACHE_LINE)
                value = e.resize(e.load(row, column, size, lanes), 8)
                for each, cells in sums.items():
                    factor = e.b.fsub(value, other) if each == "distance" else value
                    e.add_product(cells[chain], factor, other if each == "product" else factor)
        for place, cells in enumerate(sums.values()):
            line = e.offset(place, span.index, len(sums))
            for index, cell in zip(indices, cells, strict=True):
                e.add_lanes_to(out, e.offset(index, line, n), e.b.load(cell))
