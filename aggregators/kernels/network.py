"""Sorting networks: fixed lists of comparisons, which sort many columns at once without a branch."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

Comparator = tuple[int, int]


def _sort(first: int, size: int) -> Iterator[Comparator]:
    if size > 1:
        yield from _sort(first, size // 2)
        yield from _sort(first + size // 2, size // 2)
        yield from _merge(list(range(first, first + size)))


def _merge(wires: list[int]) -> Iterator[Comparator]:
    if len(wires) == 2:
        yield wires[0], wires[1]
    else:
        yield from _merge(wires[::2])
        yield from _merge(wires[1::2])
        yield from zip(wires[1:-1:2], wires[2::2], strict=True)


@lru_cache(64)
def comparators(n: int, wanted: range | None) -> tuple[Comparator, ...]:
    """Return Batcher's odd-even merge sort, or just the part that brings the ranks `wanted` together in any order."""
    # Wires beyond n would hold +Inf and never move.
    network = [pair for pair in _sort(0, 1 << (n - 1).bit_length()) if pair[1] < n]
    if wanted is None:
        return tuple(network)
    needed: list[Comparator] = []
    read_later: set[int] = set()
    for a, b in reversed(network):
        if a in read_later or b in read_later or (a in wanted) != (b in wanted):
            needed.append((a, b))
            read_later |= {a, b}
    return tuple(reversed(needed))


def merger(n: int) -> tuple[Comparator, ...]:
    """Return the network that merges two sorted halves. n is a power of two."""
    return tuple(_merge(list(range(n))))


def layers(network: tuple[Comparator, ...]) -> list[list[Comparator]]:
    """Regroup a network, to the same effect, so that the comparisons within a layer share no wire."""
    grouped: defaultdict[int, list[Comparator]] = defaultdict(list)
    depths: defaultdict[int, int] = defaultdict(int)
    for a, b in network:
        depths[a] = depths[b] = max(depths[a], depths[b]) + 1
        grouped[depths[a]].append((a, b))
    return list(grouped.values())


def partners(n: int) -> tuple[tuple[int, ...], ...]:
    """Return a whole sort as a table: in each layer, the wire with which each is compared, or else itself."""
    pairings = [dict(layer) | {b: a for a, b in layer} for layer in layers(comparators(n, None))]
    return tuple(tuple(pairing.get(wire, wire) for wire in range(n)) for pairing in pairings)
