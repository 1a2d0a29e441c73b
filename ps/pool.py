"""Collects a result for every shard, from whichever workers can compute it. So no fault changes the data's order."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from quorumsgd.messages import Failure
from quorumsgd.methods.base import Question
from quorumsgd.ps.assignment import Assignment
from quorumsgd.ps.collect import Collector, tasks_of
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.roster import EVICTED
from quorumsgd.ps.verify.claim import Claims
from quorumsgd.ps.waiting import RETRY_SECONDS
from quorumsgd.ps.waves import Waves
from quorumsgd.task import Form, Result, Task
from quorumsgd.transport.caller import COMPUTING, LATE, LOST, PAST_GRACE


@dataclass
class _Work:
    """One round's questions on their way. The keys are shards."""

    step: int
    assignment: Assignment
    groups: list[tuple[Question, Gathered]] = field(default_factory=list)
    tasks: dict[int, Task] = field(default_factory=dict)
    group_of: dict[int, Gathered] = field(default_factory=dict)
    decoded: dict[int, Task] = field(default_factory=dict)  # as their workers have got them
    seconds: list[float] = field(default_factory=list)  # that the results have taken
    handovers: int = 0  # waves in which a slow worker was given up
    without_rows: set[int] = field(default_factory=set)  # workers that have answered, and then failed to give a row

    def open_shards(self) -> list[int]:
        groups = self.group_of.items()
        return [shard for shard, group in groups if shard not in group.values and shard not in group.failures]

    def done_by(self) -> dict[int, int]:
        return {shard: group.workers[shard] for shard, group in self.group_of.items() if shard in group.values}


@dataclass
class PoolCollector(Collector):
    waves: Waves
    _stand_ins: dict[int, int] = field(default_factory=dict)

    def workers_needed(self) -> int:
        return 1

    def collect(self, step: int, questions: Sequence[Question]) -> list[Gathered]:
        work = _Work(step, Assignment(self._stand_ins))
        for question in questions:
            shards = range(self.roster.options.workers) if question.ranks is None else question.ranks
            gathered = self.matrices.empty(question.op, shards)
            gathered.f = self.roster.options.f
            work.groups.append((question, gathered))
            work.tasks |= tasks_of(question, step, shards)
            work.group_of |= dict.fromkeys(shards, gathered)
        self.waiting.begin()
        while shards := work.open_shards():
            self._compute(work)
            while not self._have_all_rows(work):
                self._compute(work)
            self._verify(work, list(work.tasks) if self.intake.fetches_rows else shards)  # a liar may have changed one
        for _, gathered in work.groups:
            self._check_overflows(step, gathered)
        self._count(work, questions[0].op)
        return [gathered for _, gathered in work.groups]

    def _compute(self, work: _Work) -> None:
        while shards := work.open_shards():
            self._view(work.step)
            wave = work.assignment.next_wave(shards, self.waves.idle(), self.waves.resting())
            if wave:
                self._play_wave(work, {worker: work.tasks[shard] for worker, shard in wave.items()})
            else:
                self._wait_for_a_worker(work)
        self.waves.typical_seconds = statistics.median_low(work.seconds or [0.0])

    def _have_all_rows(self, work: _Work) -> bool:
        """Fetch those that come in pieces, and open the shards again whose workers fail in that."""
        failures = {}
        for question, gathered in work.groups:
            for shard, failure in self.intake.fetch(work.step, question, gathered).items():
                failures[gathered.workers[shard]] = failure
                work.assignment.note_failure(gathered.workers[shard], shard, failure)
                self._give_up_if_all_overflow(work, shard)
        if failures:
            work.without_rows |= failures.keys()
            self._report(work, failures)
        return not failures

    def _play_wave(self, work: _Work, tasks: dict[int, Task]) -> None:
        def typical_seconds() -> float:
            """Each handover doubles it, since a task may be long for everyone."""
            results = len(work.seconds)
            if not results:
                return math.inf
            seconds = statistics.median_low(work.seconds)
            if 2 * results < len(tasks):  # the few who have answered would need several waves for the rest
                seconds = max(seconds, self.waves.typical_seconds) * (len(tasks) - results) / results
            return seconds * 2.0**work.handovers

        started, failures = self.caller.now(), dict[int, Failure]()
        unchecked: dict[str, dict[int, Result]] = {}  # results from this process are stored and checked as one matrix
        for worker, task, result in self.waves.ask(work.step, tasks, self.link, self.matrices.spec, typical_seconds):
            gathered = work.group_of[task.shard]
            gathered.workers[task.shard], work.decoded[task.shard] = worker, task
            if isinstance(result, Failure):
                gathered.failures[task.shard] = result
                continue
            if self.caller.transport.is_static:
                unchecked.setdefault(task.op, {})[task.shard] = result
            else:
                self.checks.admit(task.shard, result, gathered)
            if task.shard not in gathered.failures:
                work.seconds.append(self.caller.now() - started)
        for results in unchecked.values():
            self.checks.admit_together(results, work.group_of[min(results)])

        have_failed_before = set(work.assignment.failures)
        for worker, task in tasks.items():
            if failure := work.group_of[task.shard].failures.pop(task.shard, None):
                failures[worker] = failure
                work.assignment.note_failure(worker, task.shard, failure)
                self._give_up_if_all_overflow(work, task.shard)
        have_failed_again = (failures.keys() & have_failed_before) | work.without_rows
        if tasks.keys() - have_failed_again:  # a result, or a worker that was sound until now
            self.waiting.renew_patience()
        if failures:
            self._report(work, failures)

    def _report(self, work: _Work, failures: dict[int, Failure]) -> None:
        self.stop.check()
        work.handovers += PAST_GRACE in failures.values() or COMPUTING in failures.values()
        self.roster.events.failed(work.step, Gathered(Form(), {}, failures=failures))

    def _give_up_if_all_overflow(self, work: _Work, shard: int) -> None:
        """The batch is to blame once more workers have failed on it than may lie, and two if there are two."""
        overflows, banned = work.assignment.overflows.get(shard, {}), self.roster.banned.keys()
        have_failed, others = overflows.keys() - banned, self.roster.reachable() - banned - overflows.keys()
        if len(have_failed) > self.roster.liars_left() and (len(have_failed) > 1 or not others):
            work.group_of[shard].failures[shard] = overflows[min(have_failed)]

    def _check_overflows(self, step: int, gathered: Gathered) -> None:
        """The step goes without such batches only as far as `quorum` allows."""
        options = self.roster.options
        gathered.quorum = max(1, gathered.asked - (options.workers - options.quorum))
        if len(gathered.values) < gathered.quorum:
            self.finish_audits(step)
            for check in self.stall_checks:
                check(step, gathered)
            raise self.stalls.no_quorum(step, len(gathered.values), gathered.quorum, gathered.failures)
        for shard, failure in gathered.failures.items():
            detail = f"the batch of share {shard} overflows on every worker that has tried it: {failure.detail}"
            self.roster.events.record(step, None, "skipped", detail)
            self.roster.events.warn_once(shard, f"step {step} goes without one batch, since {detail}.", "batches")

    def _wait_for_a_worker(self, work: _Work) -> None:
        step, everyone = work.step, set(range(self.roster.options.workers)) - self.roster.banned.keys()
        failures = {worker: self._why_absent(worker) for worker in everyone} | work.assignment.failures
        for check in self.stall_checks:
            check(step, Gathered(Form(), {}, failures=failures))
        self.stop.check()
        is_coming = self.waiting.starting() - self.roster.barred() or self.waiting.any_computing(everyone)
        if is_coming:
            self.waiting.renew_patience()
        if self.waiting.is_out_of_patience() or not self.caller.wait(RETRY_SECONDS):
            raise self.stalls.no_quorum(step, 0, 1, failures)
        if not is_coming:
            self.stalls.note_wait(step, 0, 1, failures)
        self.roster.follow_connections(step)
        work.assignment.tries.clear()

    def _verify(self, work: _Work, shards: Sequence[int]) -> None:
        """Open a liar's shards again."""
        done_by, claims = work.done_by(), Claims(work.decoded, work.group_of, self.link)
        bans = self.verifier.verdicts(work.step, done_by.keys() & shards, claims)
        self.roster.ban(work.step, bans)
        for shard, worker in done_by.items() if bans else ():
            if worker in self.roster.banned:
                del work.group_of[shard].values[shard]

    def _count(self, work: _Work, op: str) -> None:
        """Statistics go by worker, and a worker that has done several shards counts once."""
        values = {worker: work.group_of[shard].values[shard] for shard, worker in work.done_by().items()}
        away = work.tasks.keys() - values.keys() - work.assignment.failures.keys()
        failures = {worker: self._why_absent(worker) for worker in away - self.waves.idle()} | work.assignment.failures
        failures = {worker: failures[worker] for worker in failures.keys() - values.keys() - self.roster.banned.keys()}
        by_worker = Gathered(Form(), {}, values=values, failures=failures, f=self.roster.options.f)

        timings = [timing for timing in self.caller.take_timings() if timing.op in self.matrices.spec.forms]
        self.waves.note_timings(timings)
        self.roster.events.late -= values.keys() & self.waves.idle()
        self.roster.events.failed(work.step, Gathered(Form(), {}, failures=failures))  # one may fall silent in an audit
        self.roster.events.timed(work.step, op, timings, work.assignment.failures)
        self.tallies.count(work.step, by_worker, timings)
        self.roster.count(work.step, op, by_worker)

    def _why_absent(self, worker: int) -> Failure:
        if worker in self.roster.evicted:
            return EVICTED
        return LATE if worker in self.caller.connected() else LOST
