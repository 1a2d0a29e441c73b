"""Gives one task to each of some idle workers, and waits for their results only while that is worth it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quorumsgd.link.base import Link, Tasks
from quorumsgd.messages import Failure
from quorumsgd.ps.pace import TIMES_THE_MEDIAN, slow_beyond
from quorumsgd.ps.reply_checks import ResultChecks
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.traffic import Traffic
from quorumsgd.ps.waiting import PATIENCES_TO_COMPUTE, Timeouts
from quorumsgd.task import Result, Spec, Task
from quorumsgd.transport.caller import Timing

LEAST_WAIT = 1.0  # seconds before a task goes to another worker, unless `grace` is set: a busy host has such pauses
SLOW_REPLIES_BEFORE_REST = 2
REST_TIMES_THE_REPLY = 10  # so that trying a slow worker again takes at most a tenth of the run


class Arrival(NamedTuple):
    worker: int
    task: Task  # as that worker has decoded it
    result: Result | Failure  # a result has the right form, but may hold any values


@dataclass
class Waves:
    roster: Roster
    checks: ResultChecks
    timeouts: Timeouts
    traffic: Traffic
    typical_seconds: float = 0.0  # of the latest question's results, since a worker that fails may do so at once
    transfer_seconds: float = 0.0  # that a model and a row would take besides, where the round's travel in pieces
    _has_replied: set[int] = field(default_factory=set)  # a first task may take long, while kernels are loaded
    _slow_replies: dict[int, int] = field(default_factory=dict)  # in a row
    _rests_until: dict[int, float] = field(default_factory=dict)

    @property
    def seconds_of_a_whole_task(self) -> float:
        return self.typical_seconds + self.transfer_seconds

    def idle(self) -> set[int]:
        return self.roster.caller.idle_connections().keys() - self.roster.barred()

    def resting(self) -> set[int]:
        """Return the slow workers, which get a task only if nobody else can take it."""
        now = self.roster.caller.now()
        return {rank for rank, until in self._rests_until.items() if until > now}

    def ask(
        self, step: int, tasks: Tasks, link: Link, spec: Spec, typical_seconds: Callable[[], float]
    ) -> Iterator[Arrival]:
        """Give up on a worker that is silent for a deadline, or that takes several times the typical seconds."""
        caller, timeouts = self.roster.caller, self.timeouts
        least = timeouts.deadline if tasks.keys() - self._has_replied else LEAST_WAIT

        def allowed() -> float:
            if timeouts.grace is None:
                seconds = max(least, TIMES_THE_MEDIAN * typical_seconds())
            else:
                seconds = timeouts.grace * typical_seconds()
            return min(seconds, PATIENCES_TO_COMPUTE * timeouts.patience)

        requests, decoded = link.send(tasks)
        self.traffic.sent += caller.bytes_to_send(requests)
        for rank, result in link.receive(decoded, caller.ask(requests, allowed=allowed)):
            task = decoded[rank]
            result = self.checks.in_form(result, spec.forms[task.op])
            if isinstance(result, Result):
                self.traffic.received += link.reply_bytes(task.op)
            self._has_replied.add(rank)
            yield Arrival(rank, task, result)
        self.roster.follow_connections(step)

    def note_timings(self, timings: Sequence[Timing]) -> None:
        limit = slow_beyond(self.seconds_of_a_whole_task)
        for rank, _, seconds in timings:
            self._slow_replies[rank] = self._slow_replies.get(rank, 0) + 1 if seconds > limit else 0
            if self._slow_replies[rank] >= SLOW_REPLIES_BEFORE_REST:
                self.rest(rank, seconds)

    def rest(self, rank: int, seconds: float) -> None:
        """That worker has held a round up for so long."""
        self._rests_until[rank] = self.roster.caller.now() + REST_TIMES_THE_REPLY * min(seconds, self.timeouts.deadline)
