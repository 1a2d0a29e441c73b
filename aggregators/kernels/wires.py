"""The wires on which a CPU kernel sorts a vector of adjacent columns: in registers, or in the cache.

Both kinds have the same methods, so a program is written once. Given the same network, they yield the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from quorumsgd.aggregators.kernels.emitter import Emitter, Value
from quorumsgd.aggregators.kernels.network import Comparator, comparators, merger

BLOCK = 8  # wires in the cache that can move together: two blocks fit in the registers
SPARE_WIRES = 2 * BLOCK  # they fill the last blocks with +Inf, which never moves


class Wires(ABC):
    n: Value

    def __init__(self, e: Emitter, size: int) -> None:
        self.e, self.size, self.lanes = e, size, e.machine.vector_bytes // size

    @abstractmethod
    def __getitem__(self, rank: Value) -> Value: ...

    @abstractmethod
    def __setitem__(self, rank: Value, vector: Value) -> None: ...

    @abstractmethod
    def ranks(self, start: Value, stop: Value) -> Iterator[Value]:
        """Make a for loop emit its body for each of these ranks."""

    @abstractmethod
    def slides(self, width: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Likewise for each step of a window: the rank that leaves, the one that enters, and those modulo `width`."""

    @abstractmethod
    def sort(self) -> None: ...

    def _compare(self, ranks: list[Value], network: tuple[Comparator, ...]) -> None:
        e, values = self.e, [self[rank] for rank in ranks]
        for a, b in network:
            values[a], values[b] = e.pick("<", values[a], values[b]), e.pick(">", values[a], values[b])
        for rank, value in zip(ranks, values, strict=True):
            self[rank] = value


class Unrolled(Wires):
    """Straight code for one network. It is the faster kind, but each n and f compiles anew."""

    def __init__(self, e: Emitter, size: int, n: int, wanted: range | None) -> None:
        super().__init__(e, size)
        self.n, self._wanted = n, wanted
        self._values: dict[int, Value] = {}

    def __getitem__(self, rank: int) -> Value:
        return self._values[rank]

    def __setitem__(self, rank: int, vector: Value) -> None:
        self._values[rank] = vector

    def ranks(self, start: int, stop: int) -> Iterator[int]:
        return iter(range(start, stop))

    def slides(self, width: int) -> Iterator[tuple[int, int, int]]:
        return ((first, first + width, first % width) for first in range(self.n - width))

    def sort(self) -> None:
        self._compare(list(range(self.n)), comparators(self.n, self._wanted))


class Tabled(Wires):
    """Loops that read the network from a table, and so serve any n and f. They take the kernel's first arguments.

    A network that sorts numbers also sorts blocks, if each comparison merges two sorted blocks.
    """

    ARGUMENTS = 4

    def __init__(self, e: Emitter, size: int, block: int) -> None:
        super().__init__(e, size)
        _, self.n, self._table, self._length = e.arguments(self.ARGUMENTS)
        self._block, stop = block, e.offset(self.n, SPARE_WIRES)
        self._memory = e.own_memory(0, e.offset(0, stop, e.machine.vector_bytes))
        for spare in self.ranks(self.n, stop):
            self[spare] = e.constant(float("inf"), size, self.lanes)

    def __getitem__(self, rank: Value) -> Value:
        return self.e.load(self._memory, self.e.offset(0, rank, self.lanes), self.size, self.lanes)

    def __setitem__(self, rank: Value, vector: Value) -> None:
        self.e.store(vector, self._memory, self.e.offset(0, rank, self.lanes), self.size)

    def ranks(self, start: Value, stop: Value) -> Iterator[Value]:
        with self.e.loop(start, stop) as rank:
            yield rank

    def slides(self, width: Value) -> Iterator[tuple[Value, Value, Value]]:
        b = self.e.b
        for first in self.ranks(0, b.sub(self.n, width)):
            yield first, b.add(first, width), b.urem(first, width)

    def sort(self) -> None:
        e, block = self.e, self._block
        if block > 1:
            with e.loop(0, self.n, 2 * block) as first:
                self._compare([e.offset(first, step) for step in range(2 * block)], comparators(2 * block, None))
        with e.loop(0, self._length, 2) as place:
            starts = [e.integer_at(self._table, e.offset(place, side)) for side in range(2)]
            self._compare([e.offset(start, step) for start in starts for step in range(block)], merger(2 * block))
