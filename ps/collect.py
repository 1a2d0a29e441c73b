"""What every way of collecting a question's results has. `quorum.py` and `pool.py` are the two ways."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from quorumsgd.link.base import Link, Tasks
from quorumsgd.messages import Failure, Message
from quorumsgd.methods.base import Question
from quorumsgd.ps.events import workers_text
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.reply_checks import ResultChecks
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.stalls import StallReporter
from quorumsgd.ps.tallies import Tallies
from quorumsgd.ps.traffic import Traffic
from quorumsgd.ps.verify.base import Verifier
from quorumsgd.ps.waiting import Waiting
from quorumsgd.task import Result, Task
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import LOST, Caller

log = logging.getLogger("quorumsgd")

StallCheck = Callable[[int, Gathered], None]  # raises if it is pointless to wait for a quorum at this step


class Intake:
    """Fetches the rows that have not come with their results. Here all have."""

    fetches_rows = False

    def fetch(self, step: int, question: Question, gathered: Gathered) -> dict[int, Failure]:
        """Fetch the rows of all valid results anew. Return why not by shard, and take those results out."""
        return {}


@dataclass
class Collector(ABC):
    roster: Roster
    link: Link
    intake: Intake
    caller: Caller
    checks: ResultChecks
    verifier: Verifier
    matrices: ReplyMatrices
    tallies: Tallies
    traffic: Traffic
    waiting: Waiting
    stalls: StallReporter
    stall_checks: Sequence[StallCheck]
    stop: StopRequest

    @abstractmethod
    def collect(self, step: int, questions: Sequence[Question]) -> list[Gathered]:
        """Return enough valid and verified results for each question, or raise NoQuorum."""

    @abstractmethod
    def workers_needed(self) -> int:
        """Return how many must be connected for the run to start."""

    def finish_audits(self, step: int) -> None:
        """Act on the verdicts that are still to come."""
        self.roster.ban(step, self.verifier.last_verdicts(step))

    def await_workers(self, step: int) -> None:
        """Wait for all workers, or for one deadline more once there are enough and nobody new is coming."""
        roster, most, last_join = self.roster, 0, self.caller.now()
        self.waiting.begin()
        while True:
            connected = self._view(step) - roster.banned.keys()
            absent = set(range(roster.options.workers)) - roster.barred() - connected
            if not absent:
                return
            roster.follow_connections(step)
            self.stop.check()
            now, quorum = self.caller.now(), self.workers_needed()
            if len(connected) > most:
                most, last_join = len(connected), now
            if absent & self.waiting.starting():
                last_join = now
                self.waiting.renew_patience()
            if len(connected) < quorum:
                if self.waiting.is_out_of_patience():
                    raise self.stalls.no_quorum(step, len(connected), quorum, dict.fromkeys(absent, LOST))
            elif now - last_join > self.waiting.timeouts.deadline or absent <= roster.refusals.keys():
                log.warning(f"starting without {workers_text(absent)}, who may join later. To wait, raise deadline.")
                return
            self.caller.wait(0.1)

    def _gather(
        self,
        requests: Mapping[int, Message],
        tasks: Tasks,
        group_of: Mapping[int, Gathered],
        allowed: Callable[[], float] | None = None,
    ) -> None:
        """Ask once, and store each result with its group."""
        groups = list({id(gathered): gathered for gathered in group_of.values()}.values())
        unchecked: dict[int, Result] = {}  # results from this process are stored and checked as one matrix

        def is_enough() -> bool:
            for gathered in groups:
                own = {rank: unchecked.pop(rank) for rank in list(unchecked) if group_of[rank] is gathered}
                self.checks.admit_together(own, gathered)
            return all(len(gathered.values) >= self.roster.replies_needed(gathered) for gathered in groups)

        self.traffic.sent += self.caller.bytes_to_send(requests)
        for rank, result in self.link.receive(tasks, self.caller.ask(requests, is_enough, allowed)):
            gathered = group_of[rank]
            result = self.checks.in_form(result, gathered.form)
            if isinstance(result, Failure):
                gathered.failures[rank] = result
            elif self.caller.transport.is_static:
                unchecked[rank] = result
            else:
                self.checks.admit(rank, result, gathered)
        is_enough()

    def _view(self, step: int) -> set[int]:
        reachable = self.roster.view(step)
        self.stalls.write_status(step, reachable)
        return reachable


def tasks_of(question: Question, step: int, shards: Iterable[int]) -> dict[int, Task]:
    tasks = {shard: Task(question.op, step, shard, question.payload, question.values) for shard in shards}
    for shard, own in question.own.items():
        tasks[shard] = tasks[shard]._replace(tensors={**question.payload, **own})
    return tasks
