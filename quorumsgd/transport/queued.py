"""A transport whose connections each have threads of their own, and report to the server through one queue."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from quorumsgd.messages import Message
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import Change, Joined, Left, Reply

Line = TypeVar("Line")  # one connection
Packed = TypeVar("Packed")  # a request that is ready for any number of them


class QueuedTransport(ABC, Generic[Line, Packed]):
    is_static = False

    def __init__(self) -> None:
        self.clock = Clock()
        self.lines: dict[int, Line] = {}  # as the events so far have it; a connection may be further on
        self._queue: SimpleQueue[tuple[Reply | Change, Line | None]] = SimpleQueue()
        self._last_sent: tuple[Message, Packed] | None = None

    @abstractmethod
    def pack(self, request: Message) -> Packed: ...

    @abstractmethod
    def put(self, line: Line, request: Packed) -> None: ...

    def report(self, event: Reply | Change, line: Line | None = None) -> None:
        """Any thread may call it."""
        self._queue.put((event, line))

    def send(self, peer: int, request: Message) -> None:
        if self._last_sent is None or self._last_sent[0] is not request:
            self._last_sent = request, self.pack(request)
        self.put(self.lines[peer], self._last_sent[1])

    def events(self, until: float) -> Iterator[Reply | Change]:
        self._last_sent = None
        try:
            first = self._queue.get(timeout=max(0, until - self.clock.now()))
        except Empty:
            return
        yield from self._if_current(*first)
        del first
        for _ in range(self._queue.qsize()):
            yield from self._if_current(*self._queue.get())

    def _if_current(self, event: Reply | Change, line: Line | None) -> Iterator[Reply | Change]:
        if isinstance(event, Reply | Left) and self.lines.get(event.peer) is not line:
            return
        if isinstance(event, Joined) and line is not None:
            self.lines[event.peer] = line
        elif isinstance(event, Left):
            del self.lines[event.peer]
        yield event
