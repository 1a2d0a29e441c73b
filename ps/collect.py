"""The one place that decides which replies count, and with which f. It never learns who is Byzantine."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.schema import Resolved
from quorumsgd.errors import Halted
from quorumsgd.messages import Failure, Form, Message, Outcome, is_model
from quorumsgd.methods.base import Question
from quorumsgd.ps.audit import Auditor
from quorumsgd.ps.compression import Compression
from quorumsgd.ps.launcher import Launcher
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.ps.membership import Membership, workers_text
from quorumsgd.ps.oversight import Oversight
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.reply_checks import absurd_loss, check_form, check_stored_values, check_values
from quorumsgd.ps.waiting import Waiting
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import COMPUTING, EVICTED, LOST, Ask, Caller

log = logging.getLogger("quorumsgd")

StallCheck = Callable[[int, Gathered], None]  # raises if it is pointless to wait for a quorum at this step


class NoQuorum(Halted):
    """Too few valid replies came, for too long."""


@dataclass
class Traffic:
    bytes_sent: int = 0
    bytes_received: int = 0


@dataclass
class _Asking:
    """One question on its way to a quorum."""

    question: Question
    requests: dict[int, Message]
    quorum: int
    spares: Iterator[int]
    gathered: Gathered = field(init=False)  # by the latest attempt


@dataclass
class Collector:
    config: Resolved
    forms: Mapping[str, Form]
    chain: Chain
    matrices: ReplyMatrices
    caller: Caller
    ask: Ask  # the caller's, or what stands in for it so that attackers can learn the honest rows
    membership: Membership
    worker_states: WorkerStates
    stall_checks: Sequence[StallCheck]
    stop: StopRequest
    auditor: Auditor | None
    oversight: Oversight
    compression: Compression | None  # it is a part of `ask`
    launcher: Launcher = field(default_factory=Launcher)
    traffic: Traffic = field(default_factory=Traffic)

    def __post_init__(self) -> None:
        self._wire = torch.bfloat16 if self.config.wire == "bfloat16" else self.matrices.dtype
        self._last_f: dict[str, int] = {}  # by op
        self._absurd_loss = absurd_loss(self.config)
        self._waiting = Waiting(self.config, self.caller, self.launcher, self.stop)

    def await_workers(self, step: int) -> None:
        """Wait for all workers, or for one deadline more once there is a quorum and nobody new is coming."""
        config, most, last_join = self.config, 0, self.caller.now()
        self._waiting.begin()
        while True:
            self.oversight.before_asking(step)
            wanted = set(range(config.workers)) - self.membership.banned.keys() - self.caller.evicted
            if (connected := self.caller.connected() & wanted) == wanted:
                return
            quorum = _quorum_of(config.quorum, len(wanted), len(self.caller.evicted))
            self.membership.note_changes(step, self.caller.take_changes())
            self.stop.check()
            now, absent = self.caller.now(), wanted - connected
            if len(connected) > most:
                most, last_join = len(connected), now
            if absent & self._waiting.starting():
                last_join = now
                self._waiting.renew_patience()
            if len(connected) >= quorum:
                if now - last_join > config.deadline or absent <= self.membership.refusals.keys():
                    log.warning(
                        f"starting without {workers_text(absent)}, who may join later. To wait, raise deadline."
                    )
                    return
            elif self._waiting.is_out_of_patience():
                raise self._no_quorum(step, len(connected), quorum, dict.fromkeys(absent, LOST))
            self.caller.wait(0.1)

    def collect(self, step: int, questions: Sequence[Question]) -> list[Gathered]:
        """Ask disjoint sets of workers at once, and again until each set has a quorum. Or else raise NoQuorum."""
        askings = [self._asking(each, step) for each in questions]
        self._waiting.begin()
        while True:
            short = self._attempt(step, askings)
            groups = [asking.gathered for asking in askings]
            if self._waiting.await_restarts(self._newly_lost(groups)):
                continue
            if short is not None:
                self._prepare_retry(step, askings, short)
            elif not self._waiting.await_stragglers(groups):
                break
        self._note_times(step, askings)
        if any(gathered.failures.keys() - self.membership.failing.keys() for gathered in groups):
            self.stop.check()  # a signal may have reached workers too, and the run must not differ for it
        for asking in askings:
            self.membership.count(step, asking.gathered)
            self.worker_states.stop_restoring(asking.gathered.values)
            self._report_f(step, asking)
        if not self.stop.requested:
            self.membership.gone = set(range(self.config.workers)) - self.caller.connected()
        return groups

    def _newly_lost(self, groups: Sequence[Gathered]) -> set[int]:
        """A worker may report the error that ends it, such as the loss of its GPU, a moment before it is gone."""
        lost = {rank for gathered in groups for rank, failure in gathered.failures.items() if failure is LOST}
        return lost - {rank for rank, failure in self.membership.failing.items() if failure.kind != "rejected"}

    def _prepare_retry(self, step: int, askings: Sequence[_Asking], short: Gathered) -> None:
        """Call spares, or wait a moment. Raise if it is pointless to ask again."""
        if self.config.round_f is not None and self._call_all_spares(askings):
            self.stop.check()
            return  # a few failures among the drawn say little about the model
        for check in self.stall_checks:
            check(step, short)
        self.stop.check()
        if self._call_all_spares(askings):
            return
        coming = self._waiting.computing(short) | (self._waiting.starting() & short.failures.keys())
        is_only_slow = bool(coming) and len(short.values) + len(coming) >= self._needed(short)
        if is_only_slow:
            self._waiting.renew_patience()
            self.oversight.note_long_step(step)
        if self._waiting.is_out_of_patience() or not self._waiting.pause(short):
            raise self._no_quorum(step, len(short.values), short.quorum, short.failures)
        if not is_only_slow:
            self.oversight.note_wait(step, self._shortfall(len(short.values), short.quorum, short.failures))

    def _attempt(self, step: int, askings: Sequence[_Asking]) -> Gathered | None:
        """Ask everyone once. Return the replies to a question that they do not suffice for, if there is one."""
        self.oversight.before_asking(step)
        self.worker_states.restore()
        for asking in askings:
            asking.gathered = self._empty(asking)
        self._leave_out_barred(askings)
        requests = {rank: request for asking in askings for rank, request in asking.requests.items()}
        drawn = self.auditor.begin(requests) if self.auditor else {}
        self._gather(askings, requests)
        self.membership.note_changes(step, self.caller.take_changes())
        self._waiting.note_timings(timing for timing in self.caller.take_timings() if timing.op in self.forms)
        for asking in askings:
            self.membership.note_attempt(step, asking.gathered)
        if self.auditor:
            groups = [asking.gathered for asking in askings]
            claims = {rank: partial(group.tensors_of, rank) for group in groups for rank in group.values}
            self.auditor.conclude(step, drawn, requests, claims)
            self._leave_out_barred(askings)
        for gathered in (asking.gathered for asking in askings):
            if not self._is_enough(gathered) or (f := self._f_for(gathered)) is None:
                return gathered
            gathered.f = f
        return None

    def _leave_out_barred(self, askings: Sequence[_Asking]) -> None:
        banned = self.membership.banned
        for asking in askings if banned or self.caller.evicted else ():
            for rank in banned:
                asking.requests.pop(rank, None)
                asking.gathered.values.pop(rank, None)
            asking.gathered.banned = max(0, len(banned) - (self.config.f - self.config.rule_f))
            evicted = len(asking.requests.keys() & self.caller.evicted)
            askable = len(asking.requests) - evicted
            if asking.question.optional:
                asking.gathered.quorum = self._quorum(asking.question, askable)
            else:
                asking.gathered.quorum = _quorum_of(asking.quorum, askable, evicted)

    def _is_enough(self, gathered: Gathered) -> bool:
        return len(gathered.values) >= self._needed(gathered)

    def _needed(self, gathered: Gathered) -> int:
        """Return how many valid replies make a quorum, and let the rule keep `min_f`."""
        min_f = _left_of(self.config.min_f, gathered)
        if min_f and gathered.form.segments and gathered.quorum:
            return max(gathered.quorum, self.chain.min_rows(min_f))
        return gathered.quorum

    def _f_for(self, gathered: Gathered) -> int | None:
        """Return the f that the rule runs with on these rows, or None if it cannot run.

        A failure that proves nothing may be an honest worker's, so f drops for those only as far as the rule's bound
        demands, and by no more than their number. It never drops below what is left of `min_f`.
        """
        full, min_f = self.config.rule_f - gathered.banned, _left_of(self.config.min_f, gathered)
        if not gathered.form.segments or not (gathered.quorum or gathered.values):
            return full
        highest, lowest = _left_of(self.config.rule_f, gathered), max(min_f, full - len(gathered.failures))
        return next((f for f in range(highest, lowest - 1, -1) if self.chain.accepts(len(gathered.values), f)), None)

    def _report_f(self, step: int, asking: _Asking) -> None:
        op, gathered, full = asking.question.op, asking.gathered, self.config.rule_f - asking.gathered.banned
        if gathered.f < full and gathered.f + gathered.banned not in self._last_f.values():
            proven = [rank for rank, failure in gathered.failures.items() if failure.proven]
            if gathered.f < full - len(proven):
                count, name = len(gathered.values), self.chain.name
                detail = f"{count} replies are too few for rule {name} with f={full}, so it runs with f={gathered.f}"
                log.warning(f"step {step}: {detail} until more come. To wait for them instead, set min_f to f.")
            else:
                detail = f"what {workers_text(proven)} sent is provably bad, so the other rows get f={gathered.f}"
            self.membership.event(step, None, "lowered_f", detail)
        self._last_f[op] = gathered.f + gathered.banned

    def _gather(self, askings: Sequence[_Asking], requests: Mapping[int, Message]) -> None:
        group_of = {rank: asking.gathered for asking in askings for rank in asking.requests}
        whole = sum(requests[rank].nbytes for rank in requests.keys() & self.caller.connected())
        held: dict[int, Message] = {}  # replies from this process, which are stored and checked as one matrix

        def admit_held() -> None:
            for asking in askings:
                if replies := {rank: held.pop(rank) for rank in asking.requests if rank in held}:
                    asking.gathered.store(replies)
                    for rank, failure in check_stored_values(replies, asking.gathered, self._absurd_loss).items():
                        self._admit(rank, replies[rank], failure, asking.gathered)

        def is_enough() -> bool:
            admit_held()
            return all(self._is_enough(each.gathered) for each in askings)

        for rank, outcome in self.ask(requests, is_enough):
            gathered = group_of[rank]
            reply = self._in_form(outcome, requests[rank], gathered.form)
            if isinstance(reply, Failure):
                gathered.failures[rank] = reply
            elif self.caller.transport.is_static:
                held[rank] = reply
            else:
                if (failure := check_values(reply, gathered.form, self._absurd_loss)) is None:
                    gathered.store({rank: reply})
                self._admit(rank, reply, failure, gathered)
        admit_held()
        self.traffic.bytes_sent += self.compression.take_bytes_sent() if self.compression else whole

    def _in_form(self, outcome: Outcome, request: Message, form: Form) -> Outcome:
        if isinstance(outcome, Failure):
            return outcome
        return check_form(outcome, request, form, self._wire, self.matrices.dtype) or outcome

    def _admit(self, rank: int, reply: Message, failure: Failure | None, gathered: Gathered) -> None:
        if failure is None:
            gathered.values[rank] = reply.values
            self.traffic.bytes_received += self.compression.bytes_of(reply) if self.compression else reply.nbytes
        else:
            gathered.failures[rank] = failure

    def _note_times(self, step: int, askings: Sequence[_Asking]) -> None:
        timings = list(self._waiting.timings.values())
        reported = {rank: values["seconds"] for each in askings for rank, values in each.gathered.values.items()}
        for rank, _, seconds in timings:
            if seconds := seconds or float(reported.get(rank) or 0):  # in one process, the caller's clock stands still
                self.membership.note_time(rank, seconds)
        for asking in askings:
            self.membership.note_pace(step, asking.question.op, timings, asking.gathered.failures)

    def _asking(self, question: Question, step: int) -> _Asking:
        if self.config.round_f is not None and question.spares and question.ranks is not None:
            barred, count = self.membership.banned.keys() | self.caller.evicted, len(question.ranks)
            drawn = [rank for rank in (*question.ranks, *question.spares) if rank not in barred]
            question = replace(question, ranks=drawn[:count], spares=drawn[count:])
        requests = self._requests(question, step)
        return _Asking(question, requests, self._quorum(question, len(requests)), iter(question.spares))

    def _quorum(self, question: Question, asked: int) -> int:
        config = self.config
        may_be_missing = config.workers - config.quorum  # from a subset as many as from all workers
        if question.optional:  # rows are done without only while the workers at large are sound
            failing = {rank for rank, failure in self.membership.failing.items() if failure is not EVICTED}
            are_unsound = len(failing - self.caller.evicted) > may_be_missing
            return min(1, asked) if self.forms[question.op].segments and are_unsound else 0
        if config.round_f is not None:  # the round's f, and its share of the further absences that quorum allows
            may_be_missing = max(0, config.round_f + (may_be_missing - config.f) * asked // config.workers)
        return max(1, asked - may_be_missing)

    def _requests(self, question: Question, step: int) -> dict[int, Message]:
        tensors = {name: each.to(self._wire) if is_model(name) else each for name, each in question.payload.items()}
        ranks = range(self.config.workers) if question.ranks is None else question.ranks
        requests = dict.fromkeys(ranks, Message(question.op, step, tensors, question.values))
        for rank, own in question.own.items():
            requests[rank] = Message(question.op, step, {**tensors, **own}, question.values)
        return requests

    def _call_all_spares(self, askings: Sequence[_Asking]) -> int:
        return sum(map(self._call_spares, askings))

    def _call_spares(self, asking: _Asking) -> int:
        """Pass the requests of absent workers on to live spares, and return how many were.

        Under `round_f` the rejected are replaced too, since a draw may hold more faulty workers than it can do without.
        """
        failures, replaces_rejected = asking.gathered.failures, self.config.round_f is not None
        failed = {rank for rank, failure in failures.items() if replaces_rejected or failure.kind != "rejected"}
        absent = sorted(failed - self._waiting.not_to_be_replaced(asking.gathered))
        live = self.caller.connected() - self.membership.banned.keys()
        changes = list(zip(absent, (spare for spare in asking.spares if spare in live), strict=False))
        for rank, spare in changes:
            asking.requests[spare] = asking.requests.pop(rank)
        return len(changes)

    def _empty(self, asking: _Asking) -> Gathered:
        op, asked = asking.question.op, asking.requests
        return Gathered(self.forms[op], self.matrices.of(op, len(asked)), asking.quorum, self.matrices.owners(asked))

    def _shortfall(self, count: int, quorum: int, failures: Mapping[int, Failure]) -> str:
        with_min_f = f" with min_f={self.config.min_f}" if self.config.min_f else ""
        needs = f"quorum is {quorum}" if count < quorum else f"rule {self.chain.name} needs more{with_min_f}"
        return f"{count} of {count + len(failures)} workers gave a valid reply, and {needs}"

    def _no_quorum(self, step: int, count: int, quorum: int, failures: Mapping[int, Failure]) -> NoQuorum:
        by_reason: dict[str, list[int]] = {}
        for rank, failure in sorted(failures.items()):
            is_away = failure.kind == "lost" and failure is not EVICTED
            reason = self.caller.transport.absence(rank) if is_away else failure.detail
            if failure is COMPUTING and rank in self.caller.last_errors:
                reason += f", and earlier {self.caller.last_errors[rank].detail}"
            by_reason.setdefault(self.membership.refusals.get(rank, reason), []).append(rank)
        return NoQuorum(
            f"no quorum at step {step}: {self._shortfall(count, quorum, failures)}.\n"
            + "".join(f"  {workers_text(ranks)}: {reason}\n" for reason, ranks in by_reason.items())
            + self._advice(count < quorum, failures.values())
        )

    def _advice(self, lacks_quorum: bool, failures: Collection[Failure]) -> str:
        config, way_out = self.config, ""
        if lacks_quorum:
            way_out = ", or lower quorum"
        elif config.min_f:
            way_out = ", or lower min_f and let the rule withstand fewer attackers"
        if failures and all(failure.overflow for failure in failures):
            return f"The same batches would overflow again. Mend the data or the workers{way_out}, then add --resume."
        advice = f"Mend or start the missing workers{way_out}, then add --resume."
        may_come = ("late",) if self.caller.transport.is_static else ("late", "lost")
        if any(failure.kind in may_come and failure is not EVICTED for failure in failures):
            limits = f"patience (now {config.patience:g} seconds) or deadline ({config.deadline:g})"
            advice += f" If they only need longer, raise {limits}."
        return advice


def _left_of(f: int, gathered: Gathered) -> int:
    """A ban spends one of f for good, since one liar is gone. A provably bad reply spends one for its round."""
    proven = sum(failure.proven for failure in gathered.failures.values())
    return max(0, f - gathered.banned - proven)


def _quorum_of(quorum: int, askable: int, evicted: int) -> int:
    """An evicted worker may be honest, so as many of the others may fail as before. A banned one was among those."""
    return max(1, min(quorum - evicted, askable))
