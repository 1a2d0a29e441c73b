"""One step as a training method sees it: ask the workers, aggregate their rows, and update the model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.kernels.threads import kernel_threads
from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.hardware.devices import usable_cores
from quorumsgd.messages import ROW, Tensors
from quorumsgd.methods.base import Job, Method, Question, Replies
from quorumsgd.ps.collect import Collector, Traffic
from quorumsgd.ps.membership import Membership
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.rule import ServersRule
from quorumsgd.ps.state import ServerState
from quorumsgd.ps.suspicion import evidence
from quorumsgd.record.releases import Releases

Serve = Callable[[Tensors, int], Tensors]  # what a server sends in place of some tensors at a step


@dataclass(frozen=True)
class Rounds:
    """What every round works with."""

    job: Job
    method: Method
    state: ServerState
    collector: Collector
    membership: Membership
    rule: ServersRule
    campaigns: Campaigns  # only for the record
    serve: Serve  # only a Byzantine server alters anything
    releases: Releases | None  # of a private method

    def play(self, step: int) -> dict[str, float]:
        """Make one step, and return its record. What the server keeps moves on only if it succeeds."""
        this, compression = Round(self), self.collector.compression
        if compression:
            compression.begin_round()
        scalars = self.method.round(this, step)
        self.state.method.tensors = this.state
        for segment, tensors in this.rule_states.items():
            self.state.rules[segment].tensors = dict(tensors)
        for segment, (matrix, ranks) in this.smoothed.items():
            self.state.momenta.keep(segment, matrix, ranks)
        if compression:
            compression.keep(this.counted)
        record = {"step": step, **scalars, "lr": self.state.optimizer.rate(step), **this.facts()}
        if self.job.config.round_f is not None:
            record["attackers"] = attackers = self.campaigns.count_among(this.answered, step)
            if attackers > record["f"]:
                detail = f"{attackers} of the {record['replies']} rows are attackers', and the rule had f={record['f']}"
                self.membership.event(step, None, "over_f", detail)
        return record

    def privacy(self, done: int) -> dict[str, Any]:
        """Return what the summary says of privacy, for a run that ends after this step.

        Steps that it had left count too. Whether it stops early or diverges depends on the workers' data, and the
        accountant's bound is for a number of rounds that does not.
        """
        if self.releases is None:
            return {}
        released, left = self.releases.count, self.job.config.steps - done
        return self.method.privacy(released + left) | {"released_models": released}


class Round:
    """The `RoundContext` of a training method."""

    def __init__(self, rounds: Rounds) -> None:
        self.job, self.learner, self.optimizer = rounds.job, rounds.state.learner, rounds.state.optimizer
        self.state = dict(rounds.state.method.tensors)
        self.rule_states: dict[str, Tensors] = {}  # by segment
        self.smoothed: dict[str, tuple[Tensor, Indices]] = {}  # the momenta that the server has made, and whose
        self._rounds, self._f = rounds, rounds.job.config.rule_f
        self.counted: dict[str, set[int]] = {}  # the ranks with a valid reply, by op
        self._seconds = dict.fromkeys(("compute", "transfer", "rule", "update"), 0.0)
        self._traffic = rounds.collector.traffic = Traffic()

    @property
    def answered(self) -> set[int]:
        return {rank for ranks in self.counted.values() for rank in ranks}

    def live(self) -> set[int]:
        return self._rounds.collector.caller.connected()

    def ask(self, step: int, *questions: Question) -> list[Gathered]:
        served = [replace(question, payload=self._rounds.serve(question.payload, step)) for question in questions]
        started = time.perf_counter()
        groups = self._rounds.collector.collect(step, served)
        waited = time.perf_counter() - started
        computing = min(waited, max([0.0, *(gathered.median("seconds") for gathered in groups if gathered.values)]))
        self._seconds["compute"] += computing
        self._seconds["transfer"] += waited - computing
        for question, gathered in zip(questions, groups, strict=True):
            self.counted[question.op] = set(gathered.values)
            self._f = min(self._f, gathered.f + gathered.banned)
        return groups

    def aggregate(self, replies: Replies, step: int, segment: str = ROW, weights: Floats | None = None) -> Tensor:
        assert isinstance(replies, Gathered)
        matrix, ranks = replies.matrix(segment), replies.ranks
        with self._timed("rule"), kernel_threads(len(usable_cores())):
            if segment in self._rounds.state.momenta:
                self._rounds.state.momenta.smooth(segment, matrix, ranks, replies.f)
                self.smoothed[segment] = matrix, ranks
            if weights is None:
                result = self._rounds.rule(replies, step, segment)
                self.rule_states[segment] = result.state
            else:
                result = Aggregate(replies.rows(segment).weighted_sum(weights))
            signs = evidence(matrix, replies.places, result).values()
            self._rounds.membership.judge(dict(zip(ranks.tolist(), signs, strict=True)))
            if result.flagged:
                self._rounds.membership.flag(step, result.flagged)
            if result.weights is not None:
                self._rounds.membership.weigh(ranks, result.weights[replies.places])
        return result.vector

    def update(self, vector: Tensor, step: int) -> None:
        with self._timed("update"):
            self.optimizer.apply(vector, step)

    def count_release(self) -> None:
        assert self._rounds.releases is not None, "the method must set is_private"
        self._rounds.releases.add_one()

    def facts(self) -> dict[str, float]:
        seconds = {f"{part}_seconds": round(spent, 6) for part, spent in self._seconds.items()}
        bans = {"banned": len(self._rounds.membership.banned)} if self.job.config.audit else {}
        return {"replies": len(self.answered), "f": self._f, **bans, **seconds, **asdict(self._traffic)}

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started
