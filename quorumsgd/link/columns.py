"""How a flat model is cut: into a stripe of columns for each shard, and each stripe into the pieces that travel."""

from itertools import pairwise

BLOCK = 256  # columns. Every cut is at a multiple, so that it splits no block of a codec or of a sketch
FEWEST_PIECES = 16  # of a stripe, so that one can be sent back while the next still come in
LEAST_PIECE_BYTES = 1 << 14
BYTES_OF_ALL_WORKERS = 1 << 25  # for one piece from each, so that a server's memory does not grow with their number


def stripes_of(length: int, shards: int, workers: int, first_follows_model: bool) -> list[slice]:
    """If the first shard gets the others' parameters in every round, as it must for audits, it has fewer columns.

    With a share x, it takes in n x + 1 - x models, and each other sends (n + 1) (1 - x) / (K - 1). These are equal.
    """
    if shards == 1:
        return [slice(0, length)]
    share = 1 / shards
    if first_follows_model:
        share = (workers + 2 - shards) / ((workers - 1) * (shards - 1) + workers + 1)
    blocks = length // BLOCK
    first = min(max(1, round(share * blocks)), blocks - shards + 1)
    starts = [0, *(BLOCK * (first + (blocks - first) * other // (shards - 1)) for other in range(shards - 1))]
    return [slice(start, stop) for start, stop in pairwise([*starts, length])]


def pieces_of(width: int, workers: int, itemsize: int) -> list[slice]:
    """Return them as columns within the stripe."""
    most_bytes = min(width * itemsize // FEWEST_PIECES, BYTES_OF_ALL_WORKERS // workers)
    size = -(-max(most_bytes, LEAST_PIECE_BYTES) // (itemsize * BLOCK)) * BLOCK
    return [slice(start, min(start + size, width)) for start in range(0, width, size)]


def width_of(columns: slice) -> int:
    return int(columns.stop - columns.start)


def overlap(columns: slice, within: slice) -> slice:
    """Return where the columns that both have lie, counted from the start of `within`."""
    start, stop = (min(max(each - within.start, 0), width_of(within)) for each in (columns.start, columns.stop))
    return slice(start, stop)
