"""The transport without processes. Nothing sleeps or exits, but every outcome is the one that RPC would give."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from quorumsgd.messages import Crash, Delayed, Message
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import Change, Joined, Left, Reply, Service, as_outcome

Announce = Callable[[Mapping[int, Message]], None]  # gets all requests that are waiting, before the first is answered


class _SkippingClock(Clock):
    """Computing takes no time on it, and a wait is over at once."""

    time = 0.0

    def now(self) -> float:
        return self.time


class InProcessTransport:
    is_static = True

    def __init__(self, server: int, services: Mapping[int, Service], announce: Announce = lambda _: None) -> None:
        self._announce = announce
        self._server, self._services, self._clock = server, dict(services), _SkippingClock()
        self.clock: Clock = self._clock
        self._joined = deque(Joined(peer, "in this process") for peer in services)
        self._requests: deque[tuple[int, Message]] = deque()
        self._delayed: dict[int, Reply] = {}
        for service in services.values():
            service.presence(server, True)

    def send(self, peer: int, request: Message) -> None:
        self._requests.append((peer, request))

    def events(self, until: float) -> Iterator[Reply | Change]:
        if not self._joined and not self._requests:
            self._clock.time = max(self._clock.time, min([until, *(reply.at for reply in self._delayed.values())]))
        while self._joined:
            yield self._joined.popleft()
        if self._requests:
            self._announce(dict(self._requests))
        while self._requests:
            yield from self._call(*self._requests.popleft())
        for peer in [peer for peer, reply in self._delayed.items() if reply.at <= self._clock.time]:
            yield self._delayed.pop(peer)

    def drop(self, peer: int, reason: str) -> None:
        """There is no connection that could have died."""

    def absence(self, peer: int) -> str:
        return "it crashed"

    def close(self, finished: bool) -> None:
        for service in self._services.values():
            service.presence(self._server, False)

    def _call(self, peer: int, request: Message) -> Iterator[Reply | Left]:
        answer = self._services[peer].handle(self._server, request)
        if isinstance(answer, Crash):
            del self._services[peer]
            yield Left(peer, "it crashed")
        elif isinstance(answer, Delayed):
            # One that takes the whole deadline has missed it, as on a real clock.
            due = math.nextafter(self._clock.time + answer.seconds, math.inf)
            self._delayed[peer] = Reply(peer, as_outcome(answer.reply), due)
        else:
            yield Reply(peer, as_outcome(answer), self._clock.time)
