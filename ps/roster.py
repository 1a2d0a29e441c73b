"""The one owner of who is in the job, of the quorum and of f. It never learns who is Byzantine."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from quorumsgd.aggregators.chain import Chain
from quorumsgd.errors import Halted
from quorumsgd.messages import Failure
from quorumsgd.methods.base import Question
from quorumsgd.ps.events import EventLog, workers_text
from quorumsgd.ps.replies import Gathered
from quorumsgd.record.bans import Ban, write_bans
from quorumsgd.record.evictions import read_evictions
from quorumsgd.transport.base import Change, Joined, Left, TurnedAway
from quorumsgd.transport.caller import Caller

log = logging.getLogger("quorumsgd")

EVICTED = Failure("lost", "evicted, until `quorumsgd admit`")


class Banned(NamedTuple):
    peer: int
    detail: str
    back_to: int | None = None  # the last step to keep, if later ones may hold its lies


class Undo(Exception):
    """The run must go back to this step or an earlier one, and then go on or halt."""

    def __init__(self, back_to: int, halt: Halted | None = None) -> None:
        self.back_to, self.halt = back_to, halt


class Evicted(NamedTuple):
    peer: int
    detail: str = "through the run's folder"


class Admitted(NamedTuple):
    peer: int
    detail: str = "through the run's folder"


@dataclass(frozen=True)
class QuorumOptions:
    workers: int
    quorum: int
    f: int
    min_f: int
    round_f: int | None  # where each round draws some of the workers
    rule_f: int  # that, or else f


@dataclass
class Roster:
    options: QuorumOptions
    chain: Chain
    caller: Caller
    events: EventLog
    folder: Path
    banned: dict[int, Ban]
    evicted: set[int] = field(default_factory=set)  # they stay connected, so that they wait, but are sent nothing
    refusals: dict[int, str] = field(default_factory=dict)  # why a worker that is up could not join
    failing: dict[int, Failure] = field(default_factory=dict)  # those that failed the last question with a quorum
    gone: set[int] = field(default_factory=set)  # those that were not connected after it, unless a signal had come
    with_state: set[int] = field(default_factory=set)  # those that answered it, and keep a state for a checkpoint
    _last_f: dict[str, int] = field(default_factory=dict)  # by op

    def view(self, step: int) -> set[int]:
        """Follow what `evict` and `admit` have written, and return the workers that a request can reach."""
        evicted = read_evictions(self.folder, self.options.workers)
        for rank in sorted(evicted ^ self.evicted):
            self.apply(step, Evicted(rank) if rank in evicted else Admitted(rank))
        return self.reachable()

    def reachable(self) -> set[int]:
        return self.caller.connected() - self.evicted

    def barred(self) -> set[int]:
        return self.banned.keys() | self.evicted

    def follow_connections(self, step: int) -> None:
        for change in self.caller.take_changes():
            self.apply(step, change)

    def ban(self, step: int, liars: Sequence[Banned]) -> None:
        """Raise `Undo` if the model may hold their lies. That is on disk by then, so a crash only delays it."""
        if not liars:
            return
        bans = {liar.peer: Ban(step, liar.back_to) for liar in liars}
        write_bans(self.folder, self.banned | bans)
        for rank, detail, _ in liars:
            self.banned[rank] = bans[rank]
            self.failing.pop(rank, None)
            self.with_state.discard(rank)
            self.events.banned(step, rank, detail, sorted(self.banned))
        back_to = [ban.back_to for ban in bans.values() if ban.back_to is not None]
        if back_to:
            raise Undo(min(back_to))

    def liars_left(self) -> int:
        return self.options.f - len(self.banned)

    def apply(self, step: int, event: Change | Evicted | Admitted) -> None:
        rank, detail = event
        match event:
            case Joined():
                self.refusals.pop(rank, None)
                self.events.joined(step, rank, detail)
            case Left():
                self.events.warn_of(step, rank, "lost", detail, f"worker {rank} was lost at step {step}: {detail}.")
            case TurnedAway():
                self.refusals[rank] = detail
                self.events.warn_of(step, rank, "rejected", detail, f"worker {rank} was {detail}.")
            case Evicted():
                self.evicted.add(rank)
                self.events.warn_of(step, rank, "evicted", detail, f"worker {rank} is evicted at step {step}.")
            case Admitted():
                self.evicted.remove(rank)
                self.events.record(step, rank, "admitted", detail)
                log.info(f"worker {rank} is admitted at step {step}.")

    def count(self, step: int, op: str, gathered: Gathered) -> None:
        """Take note of the replies that made a quorum."""
        self.failing |= gathered.failures
        self.with_state -= gathered.values.keys() | gathered.failures.keys()
        for rank, values in gathered.values.items():
            self.failing.pop(rank, None)
            if values.get("has_state"):
                self.with_state.add(rank)
        self._report_lowered_f(step, op, gathered)

    def pick(self, question: Question) -> tuple[Collection[int], Collection[int]]:
        """Return who is asked, and who may stand in. Where a round draws workers, the barred are passed over."""
        if question.ranks is None:
            return range(self.options.workers), question.spares
        if self.options.round_f is None or not question.spares:
            return question.ranks, question.spares
        barred = self.barred()
        drawn = [rank for rank in (*question.ranks, *question.spares) if rank not in barred]
        return drawn[: len(question.ranks)], drawn[len(question.ranks) :]

    def quorum(self, asked: Collection[int]) -> int:
        """An evicted worker may be honest, so as many of the others may fail as before. A banned one is among those."""
        options = self.options
        may_fail = options.workers - options.quorum  # from a subset as many as from all workers
        if options.round_f is not None:  # the round's f, and its share of the further absences that quorum allows
            may_fail = max(0, options.round_f + (may_fail - options.f) * len(asked) // options.workers)
        return self._without_barred(len(asked) - may_fail, asked)

    def quorum_to_start(self) -> int:
        return self._without_barred(self.options.quorum, range(self.options.workers))

    def optional_quorum(self, asked: Collection[int]) -> int:
        """Rows are done without only while the workers at large are sound."""
        failing = {rank for rank, failure in self.failing.items() if failure is not EVICTED} - self.evicted
        are_unsound = len(failing) > self.options.workers - self.options.quorum
        return int(are_unsound and not self.barred().issuperset(asked))

    def f_spent_on_bans(self) -> int:
        """How much of the rule's f the bans account for."""
        return max(0, len(self.banned) - (self.options.f - self.options.rule_f))

    def replies_needed(self, gathered: Gathered) -> int:
        """Return how many valid replies make a quorum, and let the rule keep `min_f`."""
        min_f = _left_of(self.options.min_f, gathered)
        if min_f and gathered.form.segments and gathered.quorum:
            return max(gathered.quorum, self.chain.min_rows(min_f))
        return gathered.quorum

    def f_for(self, gathered: Gathered) -> int | None:
        """Return the f that the rule runs with on these rows, or None if they are too few.

        A failure that proves nothing may be an honest worker's, so f drops for those only as far as the rule's bound
        demands, and by no more than their number. It never drops below what is left of `min_f`.
        """
        count, full = len(gathered.values), self.options.rule_f - gathered.banned
        if count < self.replies_needed(gathered):
            return None
        if not gathered.form.segments or not (gathered.quorum or count):
            return full
        highest = _left_of(self.options.rule_f, gathered)
        lowest = max(_left_of(self.options.min_f, gathered), full - len(gathered.failures))
        return next((f for f in range(highest, lowest - 1, -1) if self.chain.accepts(count, f)), None)

    def _without_barred(self, quorum: int, asked: Collection[int]) -> int:
        banned = len(self.banned.keys() & asked) if self.banned else 0
        evicted = sum(rank in asked for rank in self.evicted - self.banned.keys())
        return max(1, min(quorum, len(asked) - banned) - evicted)

    def _report_lowered_f(self, step: int, op: str, gathered: Gathered) -> None:
        full = self.options.rule_f - gathered.banned
        if gathered.f < full and gathered.f + gathered.banned not in self._last_f.values():
            proven = _proven(gathered.failures)
            if gathered.f < full - len(proven):
                count, name = len(gathered.values), self.chain.name
                detail = f"{count} replies are too few for rule {name} with f={full}, so it runs with f={gathered.f}"
                log.warning(f"step {step}: {detail} until more come. To wait for them instead, set min_f to f.")
            else:
                detail = f"what {workers_text(proven)} sent is provably bad, so the other rows get f={gathered.f}"
            self.events.record(step, None, "lowered_f", detail)
        self._last_f[op] = gathered.f + gathered.banned


def _left_of(f: int, gathered: Gathered) -> int:
    """A ban spends one of f for good, since one liar is gone. A provably bad reply spends one for its round."""
    return max(0, f - gathered.banned - len(_proven(gathered.failures)))


def _proven(failures: Mapping[int, Failure]) -> list[int]:
    return [rank for rank, failure in failures.items() if failure.proven]
