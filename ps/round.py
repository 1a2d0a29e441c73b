"""One step: the method asks the workers, has their rows reduced and updates the model; then every part commits."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.compute.learner import Learner
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job, Method, Question, Replies
from quorumsgd.ps.collect import Collector
from quorumsgd.ps.reduce import rule_threads
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.tallies import Tallies
from quorumsgd.ps.trainee import Trainee
from quorumsgd.record.releases import Releases
from quorumsgd.task import Counted, State

# Says more of a step, given its record so far and the workers whose replies have counted.
Annotation = Callable[[dict[str, float], Collection[int]], dict[str, float]]
# Acts between a step's question and its update, given the results.
Follower = Callable[[int, Sequence[Gathered]], None]


@dataclass
class Round:
    """It is the `RoundContext` of the training method."""

    job: Job
    method: Method
    trainee: Trainee
    collector: Collector
    tallies: Tallies | None  # none where audits leave nothing to suspect
    annotations: Sequence[Annotation]
    releases: Releases | None  # of a private method
    follower: Follower | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.learner, self.optimizer = self.trainee.learner, self.trainee.optimizer
        self._gathered: dict[str, Gathered] = {}  # of the step under way, by op
        self._seconds: dict[str, float] = defaultdict(float)

    def play(self, step: int) -> dict[str, float]:
        """Make one step, and return its record. What the server keeps moves on only if it succeeds."""
        self._gathered, self._seconds = {}, defaultdict(float)
        scalars = self.method.round(self, step)
        self._commit({op: gathered.values.keys() for op, gathered in self._gathered.items()})
        workers = {gathered.worker_of(shard) for gathered in self._gathered.values() for shard in gathered.values}
        return self._record(step, scalars, workers)

    def whole_learner(self) -> Learner:
        return self.learner

    @property
    def state(self) -> State:
        return self.trainee.method_state.draft

    @state.setter
    def state(self, state: State) -> None:
        self.trainee.method_state.draft = state

    def live(self) -> set[int]:
        return self.collector.roster.reachable()

    def ask(self, step: int, *questions: Question) -> list[Gathered]:
        started = time.perf_counter()
        groups = self.collector.collect(step, questions)
        waited = time.perf_counter() - started
        reported = [gathered.median("seconds") for gathered in groups if gathered.values]
        computing = min(waited, max([0.0, *reported]))
        self._seconds["compute"] += computing
        self._seconds["transfer"] += waited - computing
        for question, gathered in zip(questions, groups, strict=True):
            self._gathered[question.op], gathered.shares = gathered, question.shares(gathered)
        if self.follower is not None:
            self.follower(step, groups)
        return groups

    def aggregate(self, replies: Replies, step: int, segment: str = ROW, weights: Floats | None = None) -> Tensor:
        assert isinstance(replies, Gathered)
        with self._timed("rule"):
            return self._reduce(replies, step, segment, replies.shares if weights is None else weights)

    def sizes(self, replies: Replies) -> Floats | None:
        assert isinstance(replies, Gathered)
        sizes = self.trainee.reducers.sizes
        return None if sizes is None else sizes(replies)[replies.ranks]

    def update(self, vector: Tensor, step: int) -> None:
        with self._timed("update"):
            self.optimizer.apply(vector, step, self.job.config.seed)

    def subtract(self, change: Tensor, rate: float) -> None:
        self.learner.subtract(rate * change)

    def count_release(self) -> None:
        assert self.releases is not None, "the method must be a PrivateMethod"
        self.releases.add_one()

    def _reduce(self, replies: Gathered, step: int, segment: str, weights: Floats | None) -> Tensor:
        with rule_threads():
            result = self.trainee.reducers.reduce(replies, step, segment, weights)
            if self.tallies is not None:
                self.tallies.judge(step, replies, result, replies.rows(segment).distances_and_dots(result.vector))
        return self.trainee.momentum.smoothed(segment, result.vector)

    def _commit(self, counted: Counted) -> None:
        self.trainee.commit(counted)
        self.collector.link.commit(counted)

    def _record(self, step: int, scalars: dict[str, float], answered: set[int]) -> dict[str, float]:
        lowest_f = min(gathered.f + gathered.banned for gathered in self._gathered.values())
        record = {"step": step, **scalars, "lr": self.optimizer.rate(step), "replies": len(answered), "f": lowest_f}
        for part in ("compute", "transfer", "rule", "update"):
            record[f"{part}_seconds"] = round(self._seconds[part], 6)
        record |= self.collector.traffic.take()
        for annotate in self.annotations:
            record |= annotate(record, answered)
        return record

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started
