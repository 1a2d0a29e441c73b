"""Statistics of each worker: what it sent, how long it took, and how it stands apart. They change no update.

A worker is suspected only on evidence that no honest one gives: a ban, malformed replies, or updates that differ from
the others' although its data is known to be like theirs.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.messages import CUT_SHORT
from quorumsgd.ps.events import EventLog
from quorumsgd.ps.pace import add_time, median_time
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.suspicion import REJECTED, SIGNS, signs_of
from quorumsgd.record.bans import Ban
from quorumsgd.record.summary import SUSPECT
from quorumsgd.transport.caller import COMPUTING, Timing

FEWEST_ROUNDS = 20  # nobody is named as a suspect on less evidence than this
SETTLING_ROUNDS = 20  # in which a momentum that starts from 0 reaches nine tenths of the others'
MOST_EXCUSED_STARTS = 3  # or a liar could hide by saying that it has just started


@dataclass
class Tally:
    replies: int = 0
    rejected: int = 0
    malformed: int = 0  # those of the rejected replies that no sound worker sends
    late: int = 0
    missed: int = 0  # steps at which it was asked, and was late or away
    afresh: int = 0  # how often it has come back without its state
    settling: int = 0  # rounds to come in which its update differs for that reason alone
    cut_short: int = 0  # replies with fewer local steps than were asked for
    judged: int = 0  # rounds that gave evidence for or against it
    signs: list[float] = field(default_factory=lambda: [0.0] * len(SIGNS))  # summed over those rounds
    weighed: int = 0  # rounds in which the rule has said what weight it gave this worker
    weight: float = 0.0  # the sum of those, where an even share counts 1
    reply_times: dict[str, int] = field(default_factory=dict)

    @property
    def difference(self) -> float:
        return min(1.0, max(0.0, *self.signs) / self.judged) if self.judged else 0.0

    @property
    def stands_apart(self) -> bool:
        return self.judged >= FEWEST_ROUNDS and self.difference > SUSPECT

    @property
    def malformed_share(self) -> float:
        return self.malformed / (self.replies + self.rejected) if self.malformed else 0.0

    @property
    def mean_weight(self) -> float | None:
        rounds = self.weighed + self.rejected  # a rejected reply has had no weight
        return self.weight / rounds if rounds else None

    def judge(self, signs: list[float]) -> None:
        self.judged += 1
        self.signs = [total + sign for total, sign in zip(self.signs, signs, strict=True)]


class Tallies:
    def __init__(self, workers: int, events: EventLog, banned: Mapping[int, Ban], data_is_alike: bool = False) -> None:
        """`banned` is the roster's own, and so stays current."""
        self._events, self._banned, self._data_is_alike = events, banned, data_is_alike
        self._tallies = [Tally() for _ in range(workers)]
        self._recent = [Tally() for _ in range(workers)]
        self._last_missed: dict[int, int] = {}  # a step may ask twice

    def count(self, step: int, gathered: Gathered, timings: Iterable[Timing]) -> None:
        """Count the attempt that reached a quorum."""
        self._events.is_training = True
        for rank, values in gathered.values.items():
            tally = self._tallies[rank]
            if values.get("afresh") and (step > 1 or tally.replies):  # a step may ask twice
                tally.afresh += 1
                if tally.afresh <= MOST_EXCUSED_STARTS:
                    tally.settling = SETTLING_ROUNDS
                warning = f"worker {rank} came without its state, which starts afresh at step {step}."
                self._events.warn_once(rank, warning)
            if type(values.get(CUT_SHORT)) is int:
                tally.cut_short += 1
                why = f"it had time for only {values[CUT_SHORT]} of its local steps"
                self._events.record(step, rank, "slow", why)
                warning = f"worker {rank} is slow at step {step}: {why}. Raise deadline for more."
                self._events.warn_once(rank, warning, "local steps")
            tally.replies += 1
            self._recent[rank].replies += 1
        for rank, failure in gathered.failures.items():
            self._tallies[rank].late += failure.kind == "late"
            if failure.kind == "rejected":
                self._count_rejection(rank, failure.proven)
            elif self._last_missed.get(rank) != step:
                self._last_missed[rank] = step
                self._tallies[rank].missed += 1
            if failure is COMPUTING:
                self._events.warn_of_lateness(step, rank, failure)
        for rank, _, seconds in timings:
            if not seconds and rank in gathered.values:  # in one process, the caller's clock stands still
                seconds = float(gathered.values[rank]["seconds"] or 0)
            if seconds:
                add_time(self._tallies[rank].reply_times, seconds)

    def judge(self, step: int, replies: Gathered, result: Aggregate, distances_and_dots: Floats) -> None:
        """Compare each row with what the rule has made of them all."""
        ranks, places = list(map(replies.worker_of, replies.ranks.tolist())), replies.places
        for rank, signs in zip(ranks, signs_of(places, result, distances_and_dots).values(), strict=True):
            if self._tallies[rank].settling:
                self._tallies[rank].settling -= 1
            else:
                self._add_evidence(rank, signs)
        if result.flagged:
            self._events.flagged(step, result.flagged)
        if result.weights is not None and result.weights[places].mean() > 0:
            shares = result.weights[places] / result.weights[places].mean()
            for rank, share in zip(ranks, shares.tolist(), strict=True):
                self._tallies[rank].weighed += 1
                self._tallies[rank].weight += share

    def take_recent(self) -> dict[str, list[float | None]]:
        """Return each worker's scores over the rounds since the last call, or None where they gave no evidence."""
        recent, self._recent = self._recent, [Tally() for _ in self._recent]

        def listed(score: Callable[[Tally], float]) -> list[float | None]:
            return [round(score(tally), 3) if tally.judged else None for tally in recent]

        differences = listed(lambda tally: tally.difference)
        if self._data_is_alike:
            return {"suspicion": differences}
        return {"suspicion": listed(lambda tally: tally.malformed_share), "difference": differences}

    def suspects(self) -> dict[int, float]:
        """Leave out the banned, who are more than suspects."""
        seen = (rank for rank, tally in enumerate(self._tallies) if tally.judged >= FEWEST_ROUNDS)
        scores = {rank: self._suspicion(rank, FEWEST_ROUNDS) for rank in seen if rank not in self._banned}
        return {rank: score for rank, score in scores.items() if score > SUSPECT}

    def summary(self) -> list[dict[str, Any]]:
        has_weights = any(tally.weighed for tally in self._tallies)
        fewest_rounds = min(FEWEST_ROUNDS, max(tally.judged for tally in self._tallies))  # a short run has no more
        return [
            {
                "rank": rank,
                **{name: getattr(tally, name) for name in ("replies", "rejected", "late")},
                "suspicion": self._suspicion(rank, fewest_rounds),
                "difference": None if self._data_is_alike or not tally.judged else tally.difference,
                "seconds": median_time(tally.reply_times),
                "banned": self._banned[rank].step if rank in self._banned else None,
                "weight": tally.mean_weight if has_weights else None,
                **{name: getattr(tally, name) for name in ("cut_short", "missed", "afresh")},
            }
            for rank, tally in enumerate(self._tallies)
        ]

    def export(self) -> list[dict[str, Any]]:
        return [{name: copy(value) for name, value in vars(tally).items()} for tally in self._tallies]

    def load(self, tallies: list[dict[str, Any]]) -> None:
        self._last_missed.clear()
        known = [Tally(**deepcopy(tally)) for tally in tallies]
        self._tallies = known + [Tally() for _ in self._tallies[len(known) :]]  # a resume may add workers

    def _suspicion(self, rank: int, fewest_rounds: int) -> float:
        tally = self._tallies[rank]
        if rank in self._banned:
            return 1.0
        if self._data_is_alike and tally.judged >= fewest_rounds:
            return tally.difference
        return tally.malformed_share

    def _count_rejection(self, rank: int, is_malformed: bool) -> None:
        for tally in (self._tallies[rank], self._recent[rank]):
            tally.rejected += 1
            tally.malformed += is_malformed
        self._add_evidence(rank, REJECTED)

    def _add_evidence(self, rank: int, signs: list[float]) -> None:
        self._tallies[rank].judge(signs)
        self._recent[rank].judge(signs)
