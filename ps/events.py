"""What happens to the workers, as lines of `events.jsonl` and as warnings that do not repeat themselves."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from quorumsgd.messages import EXPORT, Failure
from quorumsgd.ps.pace import Pace
from quorumsgd.ps.replies import Gathered
from quorumsgd.record.callbacks import Callback
from quorumsgd.transport.caller import COMPUTING, PAST_GRACE, Timing

log = logging.getLogger("quorumsgd")


class EventLog:
    def __init__(self, callbacks: Callback, has_grace: bool, pools_shards: bool) -> None:
        self._callbacks, self._has_grace, self._pools_shards = callbacks, has_grace, pools_shards
        self._paces: dict[str, Pace] = defaultdict(Pace)  # by op
        self._seen: set[int] = set()
        self._announced: dict[tuple[int, str], str] = {}
        self._rejections: dict[int, tuple[int, str]] = {}
        self.late: set[int] = set()  # until they answer in time
        self.is_training = False

    def record(self, step: int, rank: int | None, kind: str, detail: str) -> None:
        self._callbacks.happened({"step": step, "worker": rank, "kind": kind, "detail": detail})

    def warn_of(self, step: int, rank: int, kind: str, detail: str, warning: str) -> None:
        self.record(step, rank, kind, detail)
        log.warning(warning)

    def warn_once(self, rank: int, text: str, topic: str = "replies") -> None:
        """Warn, unless the last warning about this worker and topic differed only in its numbers."""
        gist = re.sub(r"[0-9][0-9.e-]*", "", text)
        if self._announced.get((rank, topic)) != gist:
            log.warning(text)
        self._announced[rank, topic] = gist

    def joined(self, step: int, rank: int, detail: str) -> None:
        self.record(step, rank, "joined", detail)
        if rank in self._seen or self.is_training:
            log.info(f"worker {rank} joined at step {step}.")
        self._seen.add(rank)
        self.late.discard(rank)

    def banned(self, step: int, rank: int, mismatch: str, all_banned: Sequence[int]) -> None:
        warning = f"worker {rank} failed an audit at step {step}, and is banned: {mismatch}."
        self.warn_of(step, rank, "banned", mismatch, warning)
        self._callbacks.banned(all_banned)

    def undone(self, kept: int, reached: int) -> None:
        detail = f"steps {kept + 1} to {reached} may hold a liar's work, and are undone"
        self.record(reached + 1, None, "undone", detail)
        log.warning(f"the run goes back: {detail}.")

    def flagged(self, step: int, ranks: Sequence[int]) -> None:
        for rank in sorted(ranks):
            self.record(step, rank, "flagged", "the rule leaves it out from here on")
        log.warning(f"the rule has flagged {workers_text(ranks)} at step {step}, and leaves them out from here on.")

    def failed(self, step: int, gathered: Gathered) -> None:
        """A round may take several attempts, and nothing is logged twice."""
        self.late -= gathered.values.keys()
        for rank, failure in sorted(gathered.failures.items()):
            if failure.kind == "late" and rank not in self.late:
                self.late.add(rank)
                self.record(step, rank, "late", self._why_late(failure))
                if failure is not COMPUTING:  # the round may yet wait for that
                    self.warn_of_lateness(step, rank, failure)
            elif failure.kind == "rejected" and self._rejections.get(rank) != (step, failure.detail):
                self._rejections[rank] = step, failure.detail
                self.record(step, rank, "rejected", failure.detail)
                self.warn_once(rank, f"the reply of worker {rank} was rejected at step {step}: {failure.detail}")

    def _why_late(self, failure: Failure) -> str:
        if self._pools_shards and failure is PAST_GRACE:
            return "no reply in several times the others' time"
        return failure.detail

    def warn_of_lateness(self, step: int, rank: int, failure: Failure) -> None:
        if self._pools_shards:
            self.warn_once(rank, f"worker {rank} is late at step {step}, so others take its tasks until it answers.")
            return
        key = "grace" if failure is PAST_GRACE else "deadline"
        text = f"worker {rank} is late at step {step}, and will not be waited for until it is on time."
        self.warn_once(rank, f"{text} Steps then go without its data. If it only needs longer, raise {key}.")

    def timed(self, step: int, op: str, timings: Iterable[Timing], failures: Mapping[int, Failure]) -> None:
        seconds = {timing.peer: timing.seconds for timing in timings if timing.op == op}
        past_grace = [rank for rank, failure in failures.items() if failure is PAST_GRACE]
        for rank, why in self._paces[op].newly_slow(seconds, past_grace).items():
            self.record(step, rank, "slow", why)
            if self._pools_shards:
                advice = " Others take most of its tasks."
            elif rank in past_grace or op == EXPORT:
                advice = ""
            elif self._has_grace:
                advice = " Despite grace it is waited for while quorum or min_f needs its reply."
            else:
                advice = " Set grace to stop waiting for it."
            self.warn_once(rank, f"worker {rank} is slow at step {step}: {why}.{advice}", topic="pace")


def workers_text(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"worker{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed))}"
