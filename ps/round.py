"""One step: the method asks the workers, has their rows reduced and updates the model; then every part commits."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.kernels.threads import kernel_threads
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.hardware.devices import usable_cores
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job, Method, Question, Replies
from quorumsgd.ps.collect import Collector
from quorumsgd.ps.momenta import ServerMomentum
from quorumsgd.ps.reduce import SegmentReducers
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.state import MethodState
from quorumsgd.ps.tallies import Tallies
from quorumsgd.record.releases import Releases
from quorumsgd.task import Committed, State

# Says more of a step, given its record so far and the workers whose replies have counted.
Annotation = Callable[[dict[str, float], Collection[int]], dict[str, float]]
# Acts between a step's question and its update, given the results.
Follower = Callable[[int, Sequence[Gathered]], None]


@dataclass
class Round:
    """It is the `RoundContext` of the training method."""

    job: Job
    method: Method
    learner: Learner
    optimizer: FlatOptimizer
    method_state: MethodState
    collector: Collector
    reducers: SegmentReducers
    momentum: ServerMomentum
    tallies: Tallies | None  # none where audits leave nothing to suspect
    parts: Sequence[Committed]
    annotations: Sequence[Annotation]
    releases: Releases | None  # of a private method
    follower: Follower | None = None

    def __post_init__(self) -> None:
        self._gathered: dict[str, Gathered] = {}  # of the step under way, by op
        self._seconds: dict[str, float] = defaultdict(float)

    def play(self, step: int) -> dict[str, float]:
        """Make one step, and return its record. What the server keeps moves on only if it succeeds."""
        self._gathered, self._seconds = {}, defaultdict(float)
        scalars = self.method.round(self, step)
        counted = {op: gathered.values.keys() for op, gathered in self._gathered.items()}
        for part in self.parts:
            part.commit(counted)
        workers = {gathered.worker_of(shard) for gathered in self._gathered.values() for shard in gathered.values}
        return self._record(step, scalars, workers)

    @property
    def state(self) -> State:
        return self.method_state.draft

    @state.setter
    def state(self, state: State) -> None:
        self.method_state.draft = state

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
        self._gathered |= {question.op: gathered for question, gathered in zip(questions, groups, strict=True)}
        if self.follower is not None:
            self.follower(step, groups)
        return groups

    def aggregate(self, replies: Replies, step: int, segment: str = ROW, weights: Floats | None = None) -> Tensor:
        assert isinstance(replies, Gathered)
        with self._timed("rule"), kernel_threads(len(usable_cores())):
            if weights is None:
                result = self.reducers.reduce(replies, step, segment)
            else:
                result = Aggregate(replies.rows(segment).weighted_sum(weights))
            if self.tallies is not None:
                self.tallies.judge(step, replies, segment, result)
            return self.momentum.smoothed(segment, result.vector)

    def sizes(self, replies: Replies) -> Floats | None:
        assert isinstance(replies, Gathered)
        return None if self.reducers.sizes is None else self.reducers.sizes(replies)[replies.ranks]

    def update(self, vector: Tensor, step: int) -> None:
        with self._timed("update"):
            self.optimizer.apply(vector, step, self.job.config.seed)

    def count_release(self) -> None:
        assert self.releases is not None, "the method must be a PrivateMethod"
        self.releases.add_one()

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
