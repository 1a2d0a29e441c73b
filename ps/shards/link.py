"""The first shard's link to the workers. A task and its result pass through it, and the model and the rows do not."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.link.base import Gap, Replies, Results, Tasks, as_requests, as_result
from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.piecework import LACKS_PIECES, PARAMETERS, REPLACE, SHOW, TAGS
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import ROW, SHARD, Failure, Message, Tensors
from quorumsgd.methods.base import Question
from quorumsgd.ps.collect import Intake
from quorumsgd.ps.pace import TIMES_THE_MEDIAN
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.shards.crew import Crew
from quorumsgd.ps.shards.excerpts import gap_to_excerpts
from quorumsgd.ps.shards.keeper import Keeper, Work
from quorumsgd.ps.shards.orders import Order, Report, ShardLost
from quorumsgd.ps.shards.traces import Projection, gap_to_traces
from quorumsgd.ps.waves import LEAST_WAIT, Waves
from quorumsgd.task import Counted, Result, Task, with_tensors
from quorumsgd.transport.caller import COMPUTING, LATE, LOST, PAST_GRACE

_BY_IDENTITY = {each: each for each in (COMPUTING, LATE, LOST, PAST_GRACE)}  # as the collectors know them


@dataclass
class StripedLink(Intake):
    """A reply counts only if every shard has its part of the row, so all count the same ones."""

    crew: Crew
    plain: PlainLink
    codec: Codec | None
    stripes: Sequence[slice]
    waves: Waves
    is_pooled: bool  # then another worker can take over from a slow one
    secret: int | None  # of the sketches, where there are audits
    shows_rows: bool  # to informed attackers
    shares_of: Callable[[Question, Gathered], Floats] | None  # if the rows are added up as they come
    distances_and_dots: Floats | None = None  # of the rows that were last added up, to their mean
    _unreached: dict[int, Failure] = field(default_factory=dict)  # by the tasks under way
    _lacking: set[int] = field(default_factory=set)  # workers that have lost pieces of the model
    _models: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # for audits, with their tags
    _seconds: dict[Order, float] = field(default_factory=dict)  # that the median worker took for each, last time
    _failed_tries: int = 0  # in this round

    fetches_rows = True

    def __post_init__(self) -> None:
        self._caller = self.waves.roster.caller
        stripes = enumerate(self.stripes if self.secret is not None and self.codec is None else ())
        self._projections = [Projection(self.secret or 0, owner, stripe) for owner, stripe in stripes]

    def send(self, tasks: Tasks, whole: Collection[int] = ()) -> tuple[dict[int, Message], Tasks]:
        self._caller.connected()
        self._unreached = {rank: obstacle for rank in tasks if (obstacle := self._caller.obstacle(rank))}
        work = [(rank, task.shard) for rank, task in tasks.items() if rank not in self._unreached]
        if not work:
            return {}, tasks
        op, step, *_ = next(iter(tasks.values()))
        reports, failures = self._transfer(Keeper.spread, op, step, work, afresh=sorted(self._lacking))
        self._unreached, self._lacking = self._unreached | failures, set()
        tags = [tag for report in reports for tag in report.facts["tags"]]

        def by_tags(task: Task) -> Tensors:
            return {name: each for name, each in task.tensors.items() if name != PARAMETERS} | {
                TAGS: torch.tensor(tags)
            }

        reached = {rank: self._marked(task) for rank, task in tasks.items() if rank not in self._unreached}
        requests = as_requests(with_tensors(reached, by_tags))
        if self.secret is None:
            return requests, tasks
        return requests, with_tensors(tasks, lambda task: {**task.tensors, PARAMETERS: self._model(op, tags)})

    def receive(self, tasks: Tasks, replies: Replies) -> Results:
        yield from self._unreached.items()
        for rank, reply in list(replies) if self.shows_rows else replies:  # since `as_if_sent` asks too
            if isinstance(reply, Failure) and reply.detail == LACKS_PIECES:
                self._lacking.add(rank)
            yield rank, as_result(tasks[rank], reply)

    def as_if_sent(self, rank: int, task: Task, result: Result) -> Result | Failure:
        """The attacker gets its forged row back, for the shards to collect."""
        if ROW not in result.tensors:
            return result
        request = Message(task.op, task.step, {ROW: result.tensors[ROW]}, {REPLACE: True, SHARD: task.shard})
        ((_, outcome),) = self._caller.ask({rank: request})
        return outcome if isinstance(outcome, Failure) else result

    def fetch(self, step: int, question: Question, gathered: Gathered) -> dict[int, Failure]:
        work = [(gathered.worker_of(shard), shard) for shard in sorted(gathered.values)]
        if not work:
            return {}
        if self.shares_of is None:
            asked = range(self.plain.spec.workers) if gathered.owners is None else gathered.owners.tolist()
            reports, failures = self._transfer(Keeper.fetch, question.op, step, work, asked=list(asked))
        else:
            shares = self.shares_of(question, gathered).tolist()
            reports, failures = self._transfer(Keeper.add_up, question.op, step, work, shares=shares)
            self.distances_and_dots = total_of(reports, "distances_and_dots")
        by_shard = _failures_in(reports, "overflows")
        by_shard |= {shard: failures[worker] for worker, shard in work if worker in failures}
        for shard in by_shard:
            del gathered.values[shard]
            if self.shares_of is not None:  # the mean is void, so that worker has cost a whole transfer
                self.waves.rest(gathered.worker_of(shard), self._seconds[Keeper.add_up])
        gathered.norms = np.sqrt(total_of(reports, "squares"))[[shard not in by_shard for _, shard in work]]
        self.waves.transfer_seconds = self.crew.shards * sum(self._seconds.values())
        return by_shard

    def gap(self, task: Task, row: Tensor) -> Gap:
        number, others = self.crew.desk.expect_evidence()
        own = self.crew.order(Keeper.give_evidence, op=task.op, shard=task.shard, number=number)[0].tensors
        return partial(self._gap, own, others)

    def reply_bytes(self, op: str) -> int:
        """The rows are counted as they come."""
        return sum(self.plain.spec.forms[op].beside.values()) * self.plain.spec.dtype.itemsize

    def commit(self, counted: Counted) -> None:
        self._failed_tries = 0
        if self.codec is not None:
            self.crew.order(Keeper.commit_link, counted={op: sorted(shards) for op, shards in counted.items()})

    def _gap(self, own: Tensors, others: Sequence[Future[Tensors]], honest: Tensor) -> Tensor:
        for seconds_left in self._caller.transport.clock.countdown(self._caller.deadline + self.waves.transfer_seconds):
            if not wait(others, seconds_left).not_done:
                break
        else:
            raise ShardLost("a shard has not sent its part of an audit")
        evidence = [own, *(each.result() for each in others)]
        if self.codec is None:
            return gap_to_traces(evidence, self._projections, honest)
        return gap_to_excerpts(self.codec, evidence, self.stripes, honest)

    def _marked(self, task: Task) -> Task:
        return task._replace(values={**task.values, SHOW: True}) if self.shows_rows else task

    def _model(self, op: str, tags: list[int]) -> Tensor:
        """Return the parameters as the workers have got them."""
        if op not in self._models or self._models[op][0] != tags:
            self._models.pop(op, None)  # frees it first
            parameters = self.crew.desk.model.joined(op, tags)
            assert parameters is not None
            self._models[op] = tags, parameters
        return self._models[op][1]

    def _transfer(
        self, order: Order, op: str, step: int, work: Work, **more: Any
    ) -> tuple[list[Report], dict[int, Failure]]:
        """Return the reports, and each worker that has failed at any shard."""
        started = self._caller.now()
        reports = self.crew.order(order, op=op, step=step, work=work, seconds=self._patience(), **more)
        self._seconds[order] = max(report.facts["seconds"] for report in reports)
        self.waves.traffic.sent += sum(report.facts["sent"] for report in reports)
        self.waves.traffic.received += sum(report.facts["received"] for report in reports)
        failures = _failures_in(reports, "failures")
        self._failed_tries += bool(failures)
        for worker in failures:
            self.waves.rest(worker, self._caller.now() - started)
        return reports, failures

    def _patience(self) -> float:
        """Each failure doubles it, since most of the workers may be liars that only set a fast pace."""
        least = LEAST_WAIT if self.is_pooled and len(self._seconds) > 1 else self._caller.deadline
        return float(
            max(least, TIMES_THE_MEDIAN * max(self._seconds.values(), default=0)) * 2 ** min(self._failed_tries, 20)
        )


def total_of(reports: Sequence[Report], name: str) -> Floats:
    return np.asarray(np.sum([report.tensors[name].numpy() for report in reports], axis=0))


def _failures_in(reports: Sequence[Report], name: str) -> dict[int, Failure]:
    """Of several for one worker, the lowest shard's counts."""
    failures: Mapping[int, Any] = {key: fields for report in reversed(reports) for key, fields in report.facts[name]}
    return {key: _BY_IDENTITY.get(Failure(*fields), Failure(*fields)) for key, fields in failures.items()}
