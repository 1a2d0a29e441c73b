"""The two ends of a transport: a server that sends requests, and a service that answers them."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import Interrupted, printable
from quorumsgd.messages import ERROR, Answer, Failure, Message, Outcome
from quorumsgd.system.clock import Clock

log = logging.getLogger("quorumsgd")

MOST_WARNINGS = 1000


class Reply(NamedTuple):
    peer: int
    outcome: Outcome  # a failure if the peer reports an error, or its bytes are no message
    at: float  # when it came, by the transport's clock


class Joined(NamedTuple):
    peer: int
    detail: str


class Left(NamedTuple):
    """The connection is gone, and with it any request that was in flight."""

    peer: int
    detail: str


class TurnedAway(NamedTuple):
    """The peer is up, but has another job, key or release."""

    peer: int
    detail: str


Change = Joined | Left | TurnedAway
Locate = Callable[[Peer], Address | None]
MASTER = Peer("server", 0)  # where everyone begins, in a cluster that lists no other address


class Transport(Protocol):
    """It only carries messages. Deadlines are the caller's affair."""

    clock: Clock
    is_static: bool  # whether nothing can change by waiting

    def send(self, peer: int, request: Message) -> None:
        """The peer must have joined, and have no request in flight."""

    def events(self, until: float) -> Iterator[Reply | Change]:
        """Yield what has happened. If nothing has, wait for it until that time."""

    def drop(self, peer: int, reason: str) -> None:
        """Give up on the connection, and make a new one."""

    def absence(self, peer: int) -> str:
        """Say why a peer is not connected."""

    def close(self, finished: bool) -> None:
        """Hang up. `finished` tells the peers that the run is over, so that they need not wait for a restart."""


class Service(Protocol):
    def handle(self, server: int, request: Message) -> Answer:
        """Answer a server. It may be called from several threads, and reports a failure as an `ERROR` message."""

    def presence(self, server: int, present: bool) -> None: ...


class StopRequest:
    """Set by a signal handler, which must not take a lock, and polled wherever a server waits."""

    requested = False

    def check(self) -> None:
        if self.requested:
            raise Interrupted("interrupted")


class WarnOnce:
    """Logs each text once, and only so many, so that strangers cannot fill the log."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, text: str) -> None:
        if text not in self._said and len(self._said) < MOST_WARNINGS:
            self._said.add(text)
            log.warning(text)


def as_outcome(reply: Message) -> Outcome:
    """An error proves nothing about its sender, since an honest worker can run out of memory."""
    if reply.op != ERROR:
        return reply
    return Failure("rejected", printable(str(reply.values.get("error"))), in_attack=bool(reply.values.get("in_attack")))


def unreadable(reason: str, proven: bool) -> Failure:
    return Failure("rejected", f"unreadable reply: {reason}", proven)
