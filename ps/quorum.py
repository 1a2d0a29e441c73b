"""Has each worker compute its own shard, and asks again until enough valid and verified results are in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from quorumsgd.link.base import Tasks
from quorumsgd.methods.base import Question
from quorumsgd.ps.collect import Collector, tasks_of
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.roster import EVICTED
from quorumsgd.ps.verify.claim import Claims
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.task import Task
from quorumsgd.transport.caller import LOST


@dataclass
class _Asking:
    """One question on its way to a quorum."""

    question: Question
    tasks: dict[int, Task]
    spares: Iterator[int]
    gathered: Gathered = field(init=False)  # by the latest attempt


@dataclass
class QuorumCollector(Collector):
    worker_states: WorkerStates

    def workers_needed(self) -> int:
        return self.roster.quorum_to_start()

    def collect(self, step: int, questions: Sequence[Question]) -> list[Gathered]:
        """Ask disjoint sets of workers at once, and again until each set has a quorum. Or else raise NoQuorum."""
        askings = [self._asking(step, question) for question in questions]
        self.waiting.begin()
        while True:
            short = self._attempt(step, askings)
            groups = [asking.gathered for asking in askings]
            if self.waiting.await_restarts(self._newly_lost(groups)):
                continue
            if short is not None:
                self._prepare_retry(step, askings, short)
            elif not self.waiting.await_stragglers(groups):
                break
        if any(gathered.failures.keys() - self.roster.failing.keys() for gathered in groups):
            self.stop.check()  # a signal may have reached workers too, and the run must not differ for it
        for asking in askings:
            self._count(step, asking.question.op, asking.gathered)
        if not self.stop.requested:
            self.roster.gone = set(range(self.roster.options.workers)) - self.roster.reachable()
        return groups

    def _attempt(self, step: int, askings: Sequence[_Asking]) -> Gathered | None:
        """Ask everyone once. Return the results of a question that they do not suffice for, if there is one."""
        self.worker_states.restore(self._view(step))
        group_of = {rank: asking.gathered for asking in map(self._begin, askings) for rank in asking.tasks}
        barred = self.roster.barred()
        wanted = {rank: task for asking in askings for rank, task in asking.tasks.items() if rank not in barred}

        requests, tasks = self.link.send(wanted)
        self.verifier.begin(tasks)
        self._gather(requests, tasks, group_of)
        for asking in askings:
            asking.gathered.failures |= self.intake.fetch(step, asking.question, asking.gathered)
        self.roster.follow_connections(step)
        self.waiting.note_timings(each for each in self.caller.take_timings() if each.op in self.matrices.spec.forms)
        for asking in askings:
            self.roster.events.failed(step, asking.gathered)
            self.traffic.received += len(asking.gathered.values) * self.link.reply_bytes(asking.question.op)
        self._verify(step, askings, tasks, group_of)

        for asking in askings:
            f = self.roster.f_for(asking.gathered)
            if f is None:
                return asking.gathered
            asking.gathered.f = f
        return None

    def _verify(self, step: int, askings: Sequence[_Asking], tasks: Tasks, group_of: Mapping[int, Gathered]) -> None:
        answered = {rank for asking in askings for rank in asking.gathered.values}
        bans = self.verifier.verdicts(step, answered, Claims(tasks, group_of, self.link))
        self.roster.ban(step, bans)
        for ban in bans:
            del group_of[ban.peer].values[ban.peer]
        for asking in askings if bans else ():
            self._set_quorum(asking)

    def _count(self, step: int, op: str, gathered: Gathered) -> None:
        timings = [timing for timing in self.waiting.timings.values() if timing.op == op]
        self.roster.events.timed(step, op, timings, gathered.failures)
        self.tallies.count(step, gathered, timings)
        self.roster.count(step, op, gathered)
        self.worker_states.stop_restoring(gathered.values)

    def _asking(self, step: int, question: Question) -> _Asking:
        ranks, spares = self.roster.pick(question)
        return _Asking(question, tasks_of(question, step, ranks), iter(spares))

    def _begin(self, asking: _Asking) -> _Asking:
        asking.gathered = self.matrices.empty(asking.question.op, asking.tasks)
        evicted = (self.roster.evicted - self.roster.banned.keys()) & asking.tasks.keys()
        asking.gathered.failures = dict.fromkeys(sorted(evicted), EVICTED)
        self._set_quorum(asking)
        return asking

    def _set_quorum(self, asking: _Asking) -> None:
        gathered = asking.gathered
        gathered.banned = self.roster.f_spent_on_bans()
        if not asking.question.optional:
            gathered.quorum = self.roster.quorum(asking.tasks)
        elif gathered.form.segments:
            gathered.quorum = self.roster.optional_quorum(asking.tasks)

    def _newly_lost(self, groups: Sequence[Gathered]) -> set[int]:
        """A worker may report the error that ends it, such as the loss of its GPU, a moment before it is gone."""
        lost = {rank for gathered in groups for rank, failure in gathered.failures.items() if failure is LOST}
        return lost - {rank for rank, failure in self.roster.failing.items() if failure.kind != "rejected"}

    def _prepare_retry(self, step: int, askings: Sequence[_Asking], short: Gathered) -> None:
        """Call spares, or wait a moment. Raise if it is pointless to ask again."""
        if self.roster.options.round_f is not None and self._call_all_spares(askings):
            self.stop.check()
            return  # a few failures among the drawn say little about the model
        for check in self.stall_checks:
            check(step, short)
        self.stop.check()
        if self._call_all_spares(askings):
            return
        coming = self.waiting.computing(short) | (self.waiting.starting() & short.failures.keys())
        is_only_slow = bool(coming) and len(short.values) + len(coming) >= self.roster.replies_needed(short)
        if is_only_slow:
            self.waiting.renew_patience()
            self.stalls.note_long_step(step)
        if self.waiting.is_out_of_patience() or not self.waiting.pause(short):
            raise self.stalls.no_quorum(step, len(short.values), short.quorum, short.failures)
        if not is_only_slow:
            self.stalls.note_wait(step, len(short.values), short.quorum, short.failures)

    def _call_all_spares(self, askings: Sequence[_Asking]) -> int:
        return sum(self._call_spares(asking) for asking in askings)

    def _call_spares(self, asking: _Asking) -> int:
        """Ask live spares in the place of absent workers, and return how many.

        Under `round_f` the rejected are replaced too, since a draw may hold more faulty workers than it can do without.
        """
        failures, replaces_rejected = asking.gathered.failures, self.roster.options.round_f is not None
        failed = {rank for rank, failure in failures.items() if replaces_rejected or failure.kind != "rejected"}
        absent = sorted(failed - self.waiting.not_to_be_replaced(asking.gathered))
        live = self.roster.reachable() - self.roster.banned.keys()
        changes = list(zip(absent, (spare for spare in asking.spares if spare in live), strict=False))
        for rank, spare in changes:
            asking.tasks[spare] = asking.tasks.pop(rank)._replace(shard=spare)
        return len(changes)
