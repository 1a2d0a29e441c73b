"""The server's record of each worker: what it sent, what went wrong, and how suspect it is."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.config.schema import Config
from quorumsgd.messages import CUT_SHORT, EXPORT, Failure
from quorumsgd.ps.pace import Pace, add_time, median_time
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.suspicion import REJECTED, SIGNS
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.summary import SUSPECT
from quorumsgd.transport.base import Change, Joined, Left
from quorumsgd.transport.caller import COMPUTING, PAST_GRACE, Timing

log = logging.getLogger("quorumsgd")

FEWEST_ROUNDS = 20  # the live display names no suspect on less evidence than this


@dataclass
class Tally:
    replies: int = 0
    rejected: int = 0
    late: int = 0
    missed: int = 0  # steps at which it was asked, and was late or away
    afresh: int = 0  # how often it has come back without its state
    cut_short: int = 0  # replies with fewer local steps than were asked for
    judged: int = 0  # rounds that gave evidence for or against it
    signs: list[float] = field(default_factory=lambda: [0.0] * len(SIGNS))  # summed over those rounds
    weighed: int = 0  # rounds in which the rule has said what weight it gave this worker
    weight: float = 0.0  # the sum of those, where an even share counts 1
    reply_times: dict[str, int] = field(default_factory=dict)

    @property
    def suspicion(self) -> float:
        return min(1.0, max(0.0, *self.signs) / self.judged) if self.judged else 0.0

    @property
    def mean_weight(self) -> float | None:
        """A rejected reply has had no weight."""
        return self.weight / rounds if (rounds := self.weighed + self.rejected) else None

    def judge(self, signs: list[float]) -> None:
        self.judged += 1
        self.signs = [total + sign for total, sign in zip(self.signs, signs, strict=True)]


class Membership:
    def __init__(self, config: Config, callbacks: Callback, bans: Mapping[int, int]) -> None:
        self._callbacks, self._has_grace, workers = callbacks, config.grace is not None, config.workers
        self._tallies = [Tally() for _ in range(workers)]
        self._recent = [Tally() for _ in range(workers)]
        self._paces: dict[str, Pace] = defaultdict(Pace)  # by op
        self._late: set[int] = set()
        self._last_missed: dict[int, int] = {}  # a step may ask twice
        self._seen: set[int] = set()
        self._announced: dict[tuple[int, str], str] = {}
        self._rejections: dict[int, tuple[int, str]] = {}
        self._training = False
        self.banned = dict(bans)  # the step at which each rank was
        self.refusals: dict[int, str] = {}  # why a worker that is up could not join
        self.failing: dict[int, Failure] = {}  # those that failed the last question that had a quorum
        self.gone: set[int] = set()  # those that were not connected after it, unless a signal had come by then
        self.with_state: set[int] = set()  # those that answered theirs, and keep a state that a checkpoint needs

    def note_changes(self, step: int, changes: Iterable[Change]) -> None:
        for change in changes:
            rank, detail = change
            if isinstance(change, Joined):
                self.event(step, rank, "joined", detail)
                if rank in self._seen or self._training:
                    log.info(f"worker {rank} joined at step {step}.")
                self._seen.add(rank)
                self._late.discard(rank)
                self.refusals.pop(rank, None)
            elif isinstance(change, Left):
                self.event(step, rank, "lost", detail)
                log.warning(f"worker {rank} was lost at step {step}: {detail}.")
            else:
                self.event(step, rank, "rejected", detail)
                self.refusals[rank] = detail
                log.warning(f"worker {rank} was {detail}.")

    def note_attempt(self, step: int, gathered: Gathered) -> None:
        """Log what went wrong. A round may take several attempts, and nothing is logged twice."""
        self._late -= gathered.values.keys()
        for rank, failure in sorted(gathered.failures.items()):
            if failure.kind == "late" and rank not in self._late:
                self._late.add(rank)
                self.event(step, rank, "late", failure.detail)
                if failure is not COMPUTING:  # the round may yet wait for that
                    self._warn_of_lateness(step, rank, failure)
            elif failure.kind == "rejected" and self._rejections.get(rank) != (step, failure.detail):
                self._rejections[rank] = step, failure.detail
                self.event(step, rank, "rejected", failure.detail)
                self.warn(rank, f"the reply of worker {rank} was rejected at step {step}: {failure.detail}")

    def _warn_of_lateness(self, step: int, rank: int, failure: Failure) -> None:
        key = "grace" if failure is PAST_GRACE else "deadline"
        text = f"worker {rank} is late at step {step}, and will not be waited for until it is on time."
        self.warn(rank, f"{text} Steps then go without its data. If it only needs longer, raise {key}.")

    def note_pace(self, step: int, op: str, timings: Iterable[Timing], failures: Mapping[int, Failure]) -> None:
        seconds = {timing.peer: timing.seconds for timing in timings if timing.op == op}
        past_grace = [rank for rank, failure in failures.items() if failure is PAST_GRACE]
        for rank, why in self._paces[op].newly_slow(seconds, past_grace).items():
            self.event(step, rank, "slow", why)
            if rank in past_grace or op == EXPORT:
                advice = ""
            elif self._has_grace:
                advice = " Despite grace it is waited for while quorum or min_f needs its reply."
            else:
                advice = " Set grace to stop waiting for it."
            self.warn(rank, f"worker {rank} is slow at step {step}: {why}.{advice}", topic="pace")

    def note_time(self, rank: int, seconds: float) -> None:
        add_time(self._tallies[rank].reply_times, seconds)

    def count(self, step: int, gathered: Gathered) -> None:
        """Count the attempt that reached a quorum."""
        self._training = True
        self.failing |= gathered.failures
        self.with_state -= gathered.values.keys() | gathered.failures.keys()
        for rank, values in gathered.values.items():
            self.failing.pop(rank, None)
            if values.get("has_state"):
                self.with_state.add(rank)
            if values.get("afresh") and (step > 1 or self._tallies[rank].replies):  # a step may ask twice
                self._tallies[rank].afresh += 1
                self.warn(rank, f"worker {rank} came without its state, which starts afresh at step {step}.")
            if type(made := values.get(CUT_SHORT)) is int:
                self._tallies[rank].cut_short += 1
                self.event(step, rank, "slow", why := f"it had time for only {made} of its local steps")
                self.warn(rank, f"worker {rank} is slow at step {step}: {why}. Raise deadline for more.", "local steps")
            self._tallies[rank].replies += 1
        for rank, failure in gathered.failures.items():
            self._tallies[rank].rejected += failure.kind == "rejected"
            self._tallies[rank].late += failure.kind == "late"
            if failure.kind == "rejected":
                self.judge({rank: REJECTED})
            elif self._last_missed.get(rank) != step:
                self._last_missed[rank] = step
                self._tallies[rank].missed += 1
            if failure is COMPUTING:
                self._warn_of_lateness(step, rank, failure)

    def ban(self, step: int, rank: int, mismatch: str) -> None:
        self.banned[rank] = step
        self.failing.pop(rank, None)
        self.with_state.discard(rank)
        self.event(step, rank, "banned", mismatch)
        log.warning(f"worker {rank} failed an audit at step {step}, and is banned: {mismatch}.")
        self._callbacks.banned(sorted(self.banned))

    def flag(self, step: int, ranks: Sequence[int]) -> None:
        for rank in sorted(ranks):
            self.event(step, rank, "flagged", "the rule leaves it out from here on")
        log.warning(f"the rule has flagged {workers_text(ranks)} at step {step}, and leaves them out from here on.")

    def state_of(self, rank: int) -> str:
        """For a worker that is connected."""
        if rank in self._late:
            return "late"
        return "rejected" if rank in self.failing and self.failing[rank].kind == "rejected" else "connected"

    def judge(self, evidence: Mapping[int, list[float]]) -> None:
        for rank, signs in evidence.items():
            self._tallies[rank].judge(signs)
            self._recent[rank].judge(signs)

    def weigh(self, ranks: Indices, weights: Floats) -> None:
        if (even := weights.mean()) > 0:
            for rank, weight in zip(ranks.tolist(), (weights / even).tolist(), strict=True):
                self._tallies[rank].weighed += 1
                self._tallies[rank].weight += weight

    def take_recent_suspicion(self) -> list[float | None]:
        """Return each worker's suspicion over the rounds since the last call, or None if they gave no evidence."""
        recent, self._recent = self._recent, [Tally() for _ in self._recent]
        return [round(tally.suspicion, 3) if tally.judged else None for tally in recent]

    def suspects(self) -> dict[int, float]:
        judged = {rank: tally.suspicion for rank, tally in enumerate(self._tallies) if tally.judged >= FEWEST_ROUNDS}
        return {
            rank: suspicion for rank, suspicion in judged.items() if suspicion > SUSPECT and rank not in self.banned
        }

    def summary(self) -> list[dict[str, Any]]:
        has_weights = any(tally.weighed for tally in self._tallies)
        return [
            {"rank": rank, "replies": tally.replies, "rejected": tally.rejected, "late": tally.late}
            | {"suspicion": tally.suspicion, "seconds": median_time(tally.reply_times), "banned": self.banned.get(rank)}
            | {"cut_short": tally.cut_short, "weight": tally.mean_weight if has_weights else None}
            | {"missed": tally.missed, "afresh": tally.afresh}
            for rank, tally in enumerate(self._tallies)
        ]

    def export(self) -> list[dict[str, Any]]:
        return [asdict(tally) for tally in self._tallies]

    def load(self, tallies: list[dict[str, Any]] | None) -> None:
        self._last_missed.clear()
        known = [Tally(**deepcopy(tally)) for tally in tallies or ()]
        self._tallies = known + [Tally() for _ in self._tallies[len(known) :]]  # a resume may add workers

    def event(self, step: int, rank: int | None, kind: str, detail: str) -> None:
        self._callbacks.happened({"step": step, "worker": rank, "kind": kind, "detail": detail})

    def warn(self, rank: int, text: str, topic: str = "replies") -> None:
        """Warn, unless the last warning about this worker and topic differed only in its numbers."""
        gist = re.sub(r"[0-9][0-9.e-]*", "", text)
        if self._announced.get((rank, topic)) != gist:
            log.warning(text)
        self._announced[rank, topic] = gist


def workers_text(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"worker{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed))}"
