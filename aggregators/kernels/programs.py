"""The CPU kernels, as programs that emit vector code. Sizes are bytes per element."""

from collections.abc import Callable
from functools import partial
from itertools import product

from quorumsgd.aggregators.kernels.emitter import Element, Emitter, Span, Value

PIECE = 1024  # columns that stay in cache while all pairs visit them, and the longest float32 sum
CHAINS = 4  # independent sums, to hide the latency of an addition
CACHE_LINE = 64


def variances(e: Emitter, element: Element) -> None:
    """Take each column's variance over the scaled rows. They are seen from the first, so that no offset cancels."""
    out, n, scales, share = e.arguments(4)  # `share` points to 1 / n
    b, size, lanes = e.b, element.wide, e.machine.vector_bytes // element.wide
    zero = e.constant(0, size, lanes)
    factor = partial(e.broadcast, size=size, lanes=lanes)
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        origin = b.fmul(e.read(e.integer_at(span.rows, 0), column, element, lanes), factor(scales, 0))
        total, squares = e.variable(zero), e.variable(zero)
        with e.loop(0, n) as index:
            row = e.integer_at(span.rows, index)
            e.prefetch(row, column, element.size, 6 * CACHE_LINE)
            offset = b.fsub(b.fmul(e.read(row, column, element, lanes), factor(scales, index)), origin)
            b.store(b.fadd(b.load(total), offset), total)
            e.add_product(squares, offset, offset)
        mean, mean_square = (b.fmul(b.load(cell), factor(share, 0)) for cell in (total, squares))
        variance = b.fsub(mean_square, b.fmul(mean, mean))
        show([variance])
        e.store(e.pick(">", variance, zero), out, column, size)


def mix(e: Emitter, element: Element, out_size: int, group: int, is_sparse: bool) -> None:
    """Make each output row a float64 sum of `terms` weighted rows, which are read `group` at a time.

    If `is_sparse`, a value counts as zero where its size is below the floor of its term.
    """
    out, out_pitch, outputs, terms, sources, weights, floors = e.arguments(7)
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
        cuts = [e.broadcast(floors, cell, element.wide, lanes) if is_sparse else None for cell in cells]
        is_later, is_last = (
            b.icmp_signed("!=", first, first.type(0)),
            b.icmp_signed("==", e.offset(first, group), terms),
        )
        with e.loop(start, stop, lanes) as column:
            total = e.variable(e.constant(0, 8, lanes))
            with b.if_then(is_later):
                b.store(e.load(partial_sums, b.sub(column, start), 8, lanes), total)
            for row, factor, cut in zip(rows, factors, cuts, strict=True):
                e.prefetch(row, column, element.size, 12 * CACHE_LINE)
                value = e.read(row, column, element, lanes)
                e.add_product(total, factor, e.resize(e.zero_below(cut, value) if is_sparse else value, 8))
            with b.if_else(is_last) as (finished, unfinished):
                with finished:
                    show([b.load(total)])
                    e.store(b.load(total), e.offset(out, output, out_pitch), column, out_size)
                with unfinished:
                    e.store(b.load(total), partial_sums, b.sub(column, start), 8)


def dense_mix(e: Emitter, element: Element, sum_size: int) -> None:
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
            values = [e.resize(e.read(row, at, element, lanes), sum_size) for at in columns]
            for at in columns:
                e.prefetch(row, at, element.size, 4 * CACHE_LINE)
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


def pair_sums(e: Emitter, element: Element, sum_size: int, term: str, is_staged: bool) -> None:
    """Sum a term over the columns for each pair of rows i <= j, a square tile of pairs at a time.

    The term is "distance", "scaled" for the distance after each row is multiplied by its scale, "rescaled" for that
    with each column multiplied by its own too, "product", or "centred" for the product after row `centre` is taken
    from both. The columns' scales are one more row in the table, after the others.

    If `is_staged`, a piece of each row is widened and scaled once, into the cache, and not in each tile that reads it.
    """
    out, n, centre, scales, _ = e.arguments(5)  # n is a multiple of the tile
    b, tile, lanes = e.b, e.machine.tile, e.machine.vector_bytes // sum_size
    pitch = PIECE * sum_size + CACHE_LINE
    stage = e.own_memory(4, e.offset(0, n, pitch))
    with e.spans() as span, e.pieces(span, PIECE) as (start, stop):
        prepared = partial(_prepared_row, e, element, sum_size, term, span, n, centre, scales)

        def staged(index: Value) -> Value:
            """Return the address at which the row's column 0 would be."""
            return e.offset(e.offset(stage, index, pitch), start, -sum_size)

        def from_stage(index: Value) -> Callable[[Value], Value]:
            return partial(e.load, staged(index), size=sum_size, lanes=lanes)

        if is_staged:
            with e.loop(0, n) as index:
                read = prepared(index)
                with e.loop(start, stop, lanes) as column:
                    e.store(read(column), staged(index), column, sum_size)
        with e.loop(0, n, tile) as i, e.loop(i, n, tile) as j:
            indices = [e.offset(corner, step) for corner in (i, j) for step in range(tile)]
            reads = [from_stage(index) if is_staged else prepared(index) for index in indices]
            rows = [e.integer_at(span.rows, index) for index in indices[tile:]]
            # A row's next piece is fetched from memory once, on the diagonal. Other tiles find this piece in the cache.
            ahead = b.select(b.icmp_signed("==", i, j), i.type(PIECE * element.size), i.type(8 * CACHE_LINE))
            pairs = product(range(tile), range(tile, 2 * tile))
            sums = {pair: e.variable(e.constant(0, sum_size, lanes)) for pair in pairs}
            with e.loop(start, stop, lanes) as column:
                for row in rows:
                    e.prefetch(row, column, element.size, ahead)
                values = [read(column) for read in reads]
                for (p, q), cell in sums.items():
                    if term in ("distance", "scaled", "rescaled"):
                        gap = b.fsub(values[p], values[q])
                        e.add_product(cell, gap, gap)
                    else:
                        e.add_product(cell, values[p], values[q])
            for (p, q), cell in sums.items():
                line = e.offset(indices[p], span.index, n)
                e.add_lanes_to(out, e.offset(indices[q], line, n), b.load(cell))


def _prepared_row(
    e: Emitter, element: Element, size: int, term: str, span: Span, n: Value, centre: Value, scales: Value, index: Value
) -> Callable[[Value], Value]:
    """Return a function that reads some columns of a row, as the term of `pair_sums` needs them."""
    b, lanes = e.b, e.machine.vector_bytes // size
    row, origin = e.integer_at(span.rows, index), e.integer_at(span.rows, centre)
    if term in ("scaled", "rescaled"):
        stretch = e.resize(e.splat(e.double_at(scales, index), lanes), size)
    if term == "rescaled":
        column_scales = e.integer_at(span.rows, n)

    def read(column: Value) -> Value:
        value = e.resize(e.read(row, column, element, lanes), size)
        if term == "centred":
            value = b.fsub(value, e.resize(e.read(origin, column, element, lanes), size))
        if term in ("scaled", "rescaled"):
            value = b.fmul(value, stretch)
        if term == "rescaled":
            value = b.fmul(value, e.resize(e.load(column_scales, column, element.wide, lanes), size))
        return value

    return read


def row_sums(e: Emitter, element: Element, of_point: Element, term: str) -> None:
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
            other = None if point is None else e.resize(e.read(point, column, of_point, lanes), 8)
            for chain, row in enumerate(rows):
                e.prefetch(row, column, element.size, 16 * CACHE_LINE)
                value = e.resize(e.read(row, column, element, lanes), 8)
                for each, cells in sums.items():
                    factor = e.b.fsub(value, other) if each == "distance" else value
                    e.add_product(cells[chain], factor, other if each == "product" else factor)
        for place, cells in enumerate(sums.values()):
            line = e.offset(place, span.index, len(sums))
            for index, cell in zip(indices, cells, strict=True):
                e.add_lanes_to(out, e.offset(index, line, n), e.b.load(cell))


def added_to(e: Emitter, element: Element) -> None:
    """Add to each row its own vector, which follows the n rows in the table, and clamp the sum."""
    out, out_pitch, n, limit = e.arguments(4)
    b, size, lanes = e.b, element.wide, e.machine.vector_bytes // element.wide
    most = e.broadcast(limit, 0, size, lanes)
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(0, n) as index:
        row, vector = (e.integer_at(span.rows, at) for at in (index, e.offset(index, n)))
        with e.loop(span.start, span.stop, lanes) as column:
            e.prefetch(row, column, element.size, 32 * CACHE_LINE)
            e.prefetch(vector, column, size, 32 * CACHE_LINE)
            value = e.read(row, column, element, lanes)
            show([value])
            total = b.fadd(value, e.load(vector, column, size, lanes))
            clamped = e.pick("<", e.pick(">", total, b.fneg(most)), most)
            e.store(clamped, e.offset(out, index, out_pitch), column, size)


def census(e: Emitter, element: Element) -> None:
    """Among each row's values whose size is at least its floor: sum the squares, the signs, and the signs' sizes."""
    out, n, floors = e.arguments(3)
    b, size, lanes = e.b, element.wide, e.machine.vector_bytes // element.wide
    with e.spans() as span, e.loop(0, n) as index, e.pieces(span, 16 * PIECE) as (start, stop):
        row, floor = e.integer_at(span.rows, index), e.broadcast(floors, index, size, lanes)
        squares, balance, nonzero = (e.variable(e.constant(0, each, lanes)) for each in (8, size, size))
        with e.loop(start, stop, lanes) as column:
            e.prefetch(row, column, element.size, 32 * CACHE_LINE)
            value = e.zero_below(floor, e.read(row, column, element, lanes))
            sign = _sign(e, value, size)
            e.add_product(squares, e.resize(value, 8), e.resize(value, 8))
            b.store(b.fadd(b.load(balance), sign), balance)
            e.add_product(nonzero, sign, sign)
        for place, cell in enumerate((squares, balance, nonzero)):
            e.add_lanes_to(out, e.offset(index, e.offset(place, span.index, 3), n), b.load(cell))


def sign_sums(e: Emitter, element: Element) -> None:
    out, n = e.arguments(2)
    b, size, lanes = e.b, element.wide, e.machine.vector_bytes // element.wide
    with e.spans() as span, e.watch(size, lanes) as show, e.loop(span.start, span.stop, lanes) as column:
        zero = e.constant(0, size, lanes)
        total, faults = e.variable(zero), e.variable(zero)
        with e.loop(0, n) as index:
            row = e.integer_at(span.rows, index)
            e.prefetch(row, column, element.size, 6 * CACHE_LINE)
            value = e.read(row, column, element, lanes)
            b.store(b.fadd(b.load(total), _sign(e, value, size)), total)
            e.add_product(faults, value, zero)
        show([b.load(faults)])
        e.store(b.load(total), out, column, size)


def _sign(e: Emitter, vector: Value, size: int) -> Value:
    b = e.b
    zero, one, minus_one = (e.constant(number, size, vector.type.count) for number in (0, 1, -1))
    unless_positive = b.select(b.fcmp_ordered("<", vector, zero), minus_one, zero)
    return b.select(b.fcmp_ordered(">", vector, zero), one, unless_positive)
