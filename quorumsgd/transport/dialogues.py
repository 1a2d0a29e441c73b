"""Has many short exchanges with each of many peers at once, so that none waits for another's turn."""

import statistics
from collections.abc import Generator, Mapping
from typing import NamedTuple

from quorumsgd.messages import Failure, Message, Outcome
from quorumsgd.transport.caller import LATE, POLL_SECONDS, Caller

# It yields each request, and is sent the reply. It yields None to wait for the other dialogues, and returns a failure
# if a reply is of no use. It is closed if its peer fails.
Dialogue = Generator[Message | None, Message | None, Failure | None]

TOO_SLOW = Failure("late", "its link is several times as slow as the others'")


class Patience(NamedTuple):
    """A peer's exchanges may take `least` seconds in all, or so many `times` as long as the median peer's."""

    least: float
    times: float


class Dialogues:
    def __init__(self, caller: Caller, dialogues: Mapping[int, Dialogue], patience: Patience) -> None:
        self._caller, self._open, self._patience = caller, dict(dialogues), patience
        self._asked_at: dict[int, float] = {}  # of the requests in flight
        self._seconds = dict.fromkeys(dialogues, 0.0)  # of those that have been answered
        self.failures: dict[int, Failure] = {}
        self.bytes_sent = self.bytes_received = 0

    def hold(self) -> None:
        next_look = self._caller.now() + POLL_SECONDS
        while self._wake_the_waiting():
            for peer, outcome in self._caller.arrivals(self._asked_at):
                self._take(peer, outcome)
            if self._caller.now() >= next_look:
                self._give_up_on_the_slow()
                next_look = self._caller.now() + POLL_SECONDS
        assert not self._open, "the dialogues wait for each other"

    def typical_seconds(self) -> float:
        """Return how long the median peer's exchanges have taken so far, of those that have not failed."""
        return statistics.median_low([self._spent(peer) for peer in self._seconds if peer not in self.failures] or [0])

    def _spent(self, peer: int) -> float:
        now = self._caller.now()
        return self._seconds[peer] + now - self._asked_at.get(peer, now)

    def _wake_the_waiting(self) -> bool:
        """Return whether any request is in flight. One dialogue's end may free the others."""
        count = None
        while count != len(self._open):
            count = len(self._open)
            for peer in [peer for peer in self._open if peer not in self._asked_at]:
                self._go_on(peer, None)
        return bool(self._asked_at)

    def _take(self, peer: int, outcome: Outcome) -> None:
        if peer not in self._open:
            return
        if isinstance(outcome, Failure):
            self._end(peer, outcome)
            return
        self._seconds[peer] += self._caller.now() - self._asked_at.pop(peer)
        self.bytes_received += outcome.nbytes
        self._go_on(peer, outcome)

    def _go_on(self, peer: int, reply: Message | None) -> None:
        try:
            request = self._open[peer].send(reply)
        except StopIteration as end:
            self._end(peer, end.value)
            return
        if request is None:
            return
        if obstacle := self._caller.start(peer, request):
            self._end(peer, obstacle)
        else:
            self._asked_at[peer] = self._caller.now()
            self.bytes_sent += request.nbytes

    def _give_up_on_the_slow(self) -> None:
        most = max(self._patience.least, self._patience.times * self.typical_seconds())
        for peer, asked_at in list(self._asked_at.items()):
            if self._caller.now() - asked_at > self._caller.deadline:
                self._end(peer, LATE)
            elif self._spent(peer) > most:
                self._end(peer, TOO_SLOW)

    def _end(self, peer: int, failure: Failure | None) -> None:
        self._asked_at.pop(peer, None)
        self._open.pop(peer).close()
        if failure is not None:
            self.failures[peer] = failure
