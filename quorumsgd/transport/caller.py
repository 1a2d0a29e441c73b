"""Puts requests to many peers over any transport, and keeps the deadline."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from quorumsgd.messages import BUSY, POLL, SOONEST_BUSY, Failure, Message, Outcome
from quorumsgd.transport.base import Change, Joined, Left, Reply, StopRequest, Transport

LOST = Failure("lost", "not connected")
LATE = Failure("late", "no reply within the deadline")
COMPUTING = Failure("late", "still computing")
PAST_GRACE = Failure("late", "no reply within the grace after the quorum")

STOP_GRACE = 2.0  # seconds that a round in flight may still take after a signal
POLL_SECONDS = 0.2  # a signal cannot wake a waiting thread
DEADLINES_BEFORE_REDIAL = 3  # a connection can die without either end being told


class Timing(NamedTuple):
    peer: int
    op: str
    seconds: float


@dataclass
class _Line:
    """A connection has at most one request in flight, so that a frozen peer cannot make them pile up."""

    prompt: bool  # whether its last reply came in time
    op: str | None = None  # of the request in flight
    step: int = 0
    sent_at: float = 0
    polled_at: float = -math.inf  # when it last said that it is busy with that request
    allowed: float = math.inf  # the seconds within which the reply of a busy peer is in time
    past_grace: bool = False


class Caller:
    def __init__(self, transport: Transport, deadline: float, stop: StopRequest, grace: float | None = None) -> None:
        self.transport, self.now = transport, transport.clock.now
        self.deadline, self.stop, self._grace = deadline, stop, grace
        self._lines: dict[int, _Line] = {}
        self._redials: Counter[int] = Counter()  # since the peer's last reply
        self._joins: Counter[int] = Counter()
        self._changes: list[Change] = []
        self._timings: list[Timing] = []
        self.last_errors: dict[int, Failure] = {}  # that each peer has reported, in time or too late
        self.asked_at: dict[int, float] = {}  # when each peer was last sent a request

    def ask(
        self,
        requests: Mapping[int, Message],
        enough: Callable[[], bool] = lambda: False,
        allowed: Callable[[], float] | None = None,
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield one outcome for each peer, as it comes, by the deadline.

        Once `enough()` is true, a peer whose last reply was late is not waited for, and the others only for the grace.
        A peer that has said that it is busy fails with COMPUTING, and it is worth asking it again.

        With `allowed`, peers get as many seconds as that says, also beyond the deadline while one says that it is busy.
        """
        self._catch_up()
        started, unsent = self.now(), self._send(requests)
        yield from unsent.items()
        pending, reply_seconds = requests.keys() - unsent.keys(), list[float]()
        end = started + self.deadline
        while pending:
            if self.stop.requested:
                end = min(end, self.now() + STOP_GRACE)
            elif allowed is not None:
                end = max(end, *(self._lines[peer].polled_at + self.deadline for peer in pending))
            if allowed is not None:
                limit = min(end, started + allowed())
            else:
                limit = min(end, started + self._worth_waiting(pending, reply_seconds)) if enough() else end
            is_last_look = self.now() >= limit
            next_look = limit if self.transport.is_static else min(limit, self.now() + POLL_SECONDS)
            for event in self._noted(next_look):
                if event.peer not in pending:
                    continue
                pending.remove(event.peer)
                if isinstance(event, Reply):
                    reply_seconds.append(event.at - started)
                yield event.peer, event.outcome if isinstance(event, Reply) else LOST
            if is_last_look:
                break
        for peer in sorted(pending):
            line = self._lines[peer]
            line.past_grace = line.prompt and self.now() < end
            yield peer, self._why_late(line)

    def obstacle(self, peer: int) -> Failure | None:
        """Say why a request would not go out to this peer, as far as is known."""
        line = self._lines.get(peer)
        if line is None:
            return LOST
        return None if line.op is None else self._why_late(line)

    def start(self, peer: int, request: Message) -> Failure | None:
        """Send a request whose reply is to come from `arrivals`, or say why not."""
        obstacle = self.obstacle(peer)
        if obstacle is None:
            self.asked_at[peer] = self.now()
            self._lines[peer] = _Line(self._lines[peer].prompt, request.op, request.step, self.asked_at[peer])
            self.transport.send(peer, request)
        return obstacle

    def arrivals(self, awaited: Container[int]) -> list[tuple[int, Outcome]]:
        """Wait a moment for what ends these peers' requests. Their times count for no worker's pace."""
        events = [event for event in self._noted(self.now() + POLL_SECONDS, untimed=awaited) if event.peer in awaited]
        return [(event.peer, event.outcome if isinstance(event, Reply) else LOST) for event in events]

    def connected(self) -> set[int]:
        self._catch_up()
        return set(self._lines)

    def idle_connections(self) -> dict[int, int]:
        """Return the peers that a request would go out to now, each with a number that only its connection has."""
        return {peer: self._joins[peer] for peer in self.connected() if self._lines[peer].op is None}

    def bytes_to_send(self, requests: Mapping[int, Message]) -> int:
        return sum(requests[peer].nbytes for peer in requests.keys() & self.idle_connections().keys())

    def computing(self) -> set[int]:
        """Return the peers that have said, within the last deadline, that their reply is on its way."""
        return {peer for peer in self.connected() if self._is_computing(self._lines[peer])}

    def is_prompt(self, peer: int) -> bool:
        return peer in self._lines and self._lines[peer].prompt

    def stop_waiting(self, seconds: float) -> None:
        """A peer that is still computing is waited for again only if its reply takes no longer than this in all."""
        for line in self._lines.values():
            line.allowed = min(line.allowed, seconds)

    def free_for_saving(self, peers: set[int]) -> None:
        """After a signal, wait a moment for these peers' long requests to end."""
        end = self.now() + STOP_GRACE
        while self.stop.requested and peers & self.computing() and self.now() < end:
            self.wait(POLL_SECONDS)

    def take_changes(self) -> list[Change]:
        """Return who joined, left or was turned away since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def take_timings(self) -> list[Timing]:
        """Return how long each reply since the last call took, those that came too late included."""
        timings, self._timings = self._timings, []
        return timings

    def forget_timings(self, ops: Container[str]) -> None:
        self._timings = [timing for timing in self._timings if timing.op not in ops]

    def wait(self, seconds: float) -> bool:
        """Wait for something to change. Return False at once if nothing ever can."""
        if self.transport.is_static:
            return False
        self._catch_up(self.now() + seconds)
        return True

    def _send(self, requests: Mapping[int, Message]) -> dict[int, Failure]:
        """Return why not, for those that could not be sent."""
        obstacles = {peer: self.start(peer, request) for peer, request in requests.items()}
        return {peer: obstacle for peer, obstacle in obstacles.items() if obstacle is not None}

    def _why_late(self, line: _Line) -> Failure:
        if line.past_grace and self.now() - line.sent_at < self.deadline:
            return PAST_GRACE
        return COMPUTING if self._is_computing(line) else LATE

    def _is_computing(self, line: _Line) -> bool:
        return line.op is not None and self.now() - line.polled_at <= self.deadline

    def _says_busy(self, reply: Reply) -> bool:
        line = self._lines[reply.peer]
        is_busy = isinstance(reply.outcome, Message) and reply.outcome.op == BUSY
        return is_busy and reply.at - max(line.sent_at, line.polled_at) >= SOONEST_BUSY

    def _poll(self, peer: int) -> Iterator[Reply]:
        """After a signal the request ends instead, so that the peer can be asked for its state."""
        line = self._lines[peer]
        if self.stop.requested or line.op is None:
            line.op = None
            yield Reply(peer, COMPUTING, self.now())
        else:
            line.polled_at = self.now()
            self.transport.send(peer, Message(line.op, line.step, values={POLL: True}))

    def _worth_waiting(self, pending: set[int], reply_seconds: list[float]) -> float:
        """How long to wait in all, given that there are enough replies."""
        if not any(self._lines[peer].prompt for peer in pending):
            return 0
        return self._grace * statistics.median(reply_seconds) if self._grace and reply_seconds else math.inf

    def _catch_up(self, until: float = -math.inf) -> None:
        for _ in self._noted(until):
            pass  # a reply that nobody waits for any more can never pass for a new one
        for peer, line in [item for item in self._lines.items() if item[1].op is not None]:
            patience = DEADLINES_BEFORE_REDIAL * self.deadline * 2 ** self._redials[peer]  # each redial costs an id
            if self.now() - max(line.sent_at, line.polled_at) > patience:
                self._redials[peer] += 1
                self.transport.drop(peer, f"no reply for {patience:g} seconds, so it is dialled again")

    def _noted(self, until: float, untimed: Container[int] = ()) -> Iterator[Reply | Left]:
        """Keep track of every event, and yield those that end a request."""
        for event in self.transport.events(until):
            if isinstance(event, Reply):
                if self._says_busy(event):
                    yield from self._poll(event.peer)
                    continue
                line = self._lines[event.peer]
                seconds, silence = event.at - line.sent_at, event.at - max(line.sent_at, line.polled_at)
                if event.peer not in untimed:
                    self._timings.append(Timing(event.peer, line.op or "", seconds))
                line.op, line.prompt = None, silence <= self.deadline and seconds <= max(self.deadline, line.allowed)
                self._redials.pop(event.peer, None)
                if isinstance(event.outcome, Failure):
                    self.last_errors[event.peer] = event.outcome
                yield event
                continue
            self._changes.append(event)
            if isinstance(event, Joined):
                self._lines[event.peer] = _Line(prompt=not self._redials[event.peer])
                self._joins[event.peer] += 1
            elif isinstance(event, Left):
                del self._lines[event.peer]
                yield event
