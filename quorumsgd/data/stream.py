"""Training data that can only be read in order. It starts again when it ends."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quorumsgd.data.samples import Batch, Indices, Samples
from quorumsgd.data.shard import Shard
from quorumsgd.data.sources import Source
from quorumsgd.errors import InputError
from quorumsgd.streams import derive_seed, user_stream


class Stream(Samples):
    """As numbered samples, it is only its head."""

    def __init__(self, source: Source, head: Samples, collate: Callable[[list[Any]], Batch], is_shared: bool) -> None:
        self.source, self.head, self.collate, self.is_shared = source, head, collate, is_shared

    def __len__(self) -> int:
        return len(self.head)

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        return self.head.batch(indices, seed)

    @property
    def labels(self) -> None:
        return None

    def content(self) -> Iterable[Any]:
        return self.head.content()

    def digest(self) -> str:
        return self.head.digest()

    def endless(self) -> Iterator[Any]:
        while True:
            items = self.source.read()
            if not (first := list(islice(items, 1))):
                raise InputError(f"data: {self.source.description} is used up. Have its __iter__ start anew.")
            yield from first
            yield from items


@dataclass
class StreamShard(Shard):
    """Workers take a shared stream's batches in turn. To reach an earlier batch, it reads again from the start."""

    shards: int = 1
    kept: int = 1  # batches that a method may ask for again

    def __post_init__(self) -> None:
        self._items: Iterator[Any] | None = None
        self._next, self._recent = 0, OrderedDict[int, list[Any]]()

    def load(self, number: int) -> Batch:
        stream = self.samples
        assert isinstance(stream, Stream)
        if number not in self._recent and (self._items is None or number < self._next):
            self._items, self._next = stream.endless(), 0
        while number not in self._recent:
            self._read_on(stream)
        with user_stream(derive_seed(self.seed, "augment", self.rank, number)):
            batch = stream.collate(self._recent[number])
        return batch if self.alter is None else self.alter(batch, self.batch_indices(number), number)

    def _read_on(self, stream: Stream) -> None:
        """All readers of a shared stream seed it alike, so that it shuffles alike and they get different samples."""
        items, self._items = self._items, None  # one that has failed is not read again
        assert items is not None
        turn, turns = (self.rank, self.shards) if stream.is_shared else (0, 1)
        with user_stream(derive_seed(self.seed, "stream", self.rank - turn, self._next)):
            self._recent[self._next] = list(islice(items, turns * self.size))[turn * self.size :][: self.size]
        self._items, self._next = items, self._next + 1
        if len(self._recent) > self.kept:
            self._recent.popitem(last=False)
