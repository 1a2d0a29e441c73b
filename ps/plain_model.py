"""The plain model of a vote. It follows the guarded one through each round, and can never hold the run up."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from quorumsgd.compute.learner import Learner
from quorumsgd.messages import plain_op
from quorumsgd.methods.base import Question
from quorumsgd.ps.collect import Collector, tasks_of
from quorumsgd.ps.pace import TIMES_THE_MEDIAN
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.round import Round
from quorumsgd.ps.waiting import Allowance

log = logging.getLogger("quorumsgd")

COSTS = ("compute_seconds", "transfer_seconds", "rule_seconds", "update_seconds", "bytes_sent", "bytes_received")


class Ending(NamedTuple):
    step: int
    reason: str


class _NoUpdate(Exception):
    def __init__(self, has_overflowed: bool) -> None:
        self.has_overflowed = has_overflowed


@dataclass
class FollowingCollector(Collector):
    """Asks the workers whose replies have just counted for the guarded model, once. Failures count against nobody."""

    leader: Gathered = field(init=False)

    def workers_needed(self) -> int:
        return 0

    def collect(self, step: int, questions: Sequence[Question]) -> list[Gathered]:
        (question,) = questions
        op, ranks, f = plain_op(question.op), sorted(self.leader.values), self.leader.f
        gathered = self.matrices.empty(op, ranks)
        question = replace(question, op=op)
        requests, tasks = self.link.send(tasks_of(question, step, ranks))
        timeouts = self.waiting.timeouts
        times, least = (timeouts.grace, 0.0) if timeouts.grace else (TIMES_THE_MEDIAN, timeouts.deadline)
        allowed = Allowance(self.caller, timeouts, lambda: gathered.asked >= len(ranks) - f, times, least)
        self._gather(requests, tasks, dict.fromkeys(ranks, gathered), allowed)
        gathered.failures |= self.intake.fetch(step, question, gathered)
        self.caller.forget_timings({op})
        if any(failure.kind != "rejected" for failure in gathered.failures.values()):
            self.stop.check()  # neither model has changed yet
        self.traffic.received += len(gathered.values) * self.link.reply_bytes(op)
        self.link.commit({op: gathered.values.keys()})
        overflows = sum(failure.overflow for failure in gathered.failures.values())
        if overflows > f or not gathered.values:
            raise _NoUpdate(has_overflowed=overflows > f)
        gathered.f = min(f, (len(gathered.values) - 1) // 2)
        return [gathered]


@dataclass
class PlainModel:
    round: Round
    collector: FollowingCollector
    ending: Ending | None = None
    _record: dict[str, float] = field(default_factory=dict)  # of the step under way

    @property
    def learner(self) -> Learner:
        return self.round.whole_learner()

    def follow(self, step: int, groups: Sequence[Gathered]) -> None:
        """Its whole step lies between the guarded model's question and update, so both make a step or neither."""
        self._record = {}
        if self.ending is not None:
            return
        (self.collector.leader,) = groups
        try:
            self._record = self.round.play(step)
        except _NoUpdate as lack:
            if lack.has_overflowed:
                self.end(step, "it has diverged")

    def end(self, step: int, reason: str) -> None:
        self.ending = Ending(step, reason)
        self.collector.roster.events.record(step, None, "voted", f"the plain model has lost: {reason}")
        log.warning(f"step {step}: the plain model has lost, since {reason}. Only the guarded one trains on.")

    def annotate(self, record: dict[str, float], answered: Collection[int]) -> dict[str, float]:
        if not self._record:
            return {}
        costs = {name: round(record[name] + self._record[name], 6) for name in COSTS}
        return costs | {"plain_loss": self._record["loss"]}

    def export(self) -> dict[str, Any]:
        return {"plain_ending": self.ending and list(self.ending)}

    def load(self, state: Mapping[str, Any]) -> None:
        ending = state.get("plain_ending")
        self.ending = Ending(*ending) if ending else None
