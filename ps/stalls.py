"""Tells the operator what a server is waiting for: in `status.json`, in the log, and at last in an error."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from quorumsgd.errors import Halted
from quorumsgd.messages import Failure
from quorumsgd.ps.events import workers_text
from quorumsgd.ps.roster import EVICTED, Roster
from quorumsgd.ps.waiting import Timeouts
from quorumsgd.record.status import StatusFile
from quorumsgd.transport.caller import COMPUTING

log = logging.getLogger("quorumsgd")


class NoQuorum(Halted):
    """Too few valid replies came, for too long."""


@dataclass
class StallReporter:
    roster: Roster
    timeouts: Timeouts
    status: StatusFile
    pools_shards: bool
    _reasons: dict[int, str] = field(default_factory=dict)  # why the latest step that has had to wait does
    _has_told_of_long_steps: bool = False

    def write_status(self, step: int, reachable: Collection[int]) -> None:
        states = [
            self._state_of(rank) if rank in reachable else "absent" for rank in range(self.roster.options.workers)
        ]
        self.status.write(step - 1, states, self._reasons.get(step))

    def note_wait(self, step: int, count: int, quorum: int, failures: Mapping[int, Failure]) -> None:
        reason = self._shortfall(count, quorum, failures)
        if step not in self._reasons:
            log.warning(f"step {step} waits: {reason}.")
        self._reasons = {step: reason}

    def note_long_step(self, step: int) -> None:
        if not self._has_told_of_long_steps:
            log.info(f"step {step} takes longer than the deadline. Workers that are still at work are waited for.")
        self._has_told_of_long_steps = True

    def no_quorum(self, step: int, count: int, quorum: int, failures: Mapping[int, Failure]) -> NoQuorum:
        by_reason: dict[str, list[int]] = {}
        for rank, failure in sorted(failures.items()):
            by_reason.setdefault(self._why_missing(rank, failure), []).append(rank)
        return NoQuorum(
            f"no quorum at step {step}: {self._shortfall(count, quorum, failures)}.\n"
            + "".join(f"  {workers_text(ranks)}: {reason}\n" for reason, ranks in by_reason.items())
            + self._advice(count, quorum, failures.values())
        )

    def _state_of(self, rank: int) -> str:
        if rank in self.roster.events.late:
            return "late"
        failure = self.roster.failing.get(rank)
        return "rejected" if failure and failure.kind == "rejected" else "connected"

    def _shortfall(self, count: int, quorum: int, failures: Mapping[int, Failure]) -> str:
        if self.pools_shards and not _all_overflow(failures.values()):
            return "no worker can take a task"
        min_f, valid = self.roster.options.min_f, f"{count} of {count + len(failures)} workers gave a valid reply"
        if count < quorum:
            return f"{valid}, and quorum is {quorum}"
        return f"{valid}, and rule {self.roster.chain.name} needs more" + (f" with min_f={min_f}" if min_f else "")

    def _why_missing(self, rank: int, failure: Failure) -> str:
        caller = self.roster.caller
        if rank in self.roster.refusals:
            return self.roster.refusals[rank]
        if failure.kind == "lost" and failure is not EVICTED:
            return caller.transport.absence(rank)
        if failure is COMPUTING and rank in caller.last_errors:
            return f"{failure.detail}, and earlier {caller.last_errors[rank].detail}"
        return failure.detail

    def _advice(self, count: int, quorum: int, failures: Collection[Failure]) -> str:
        way_out = ""
        if count < quorum:
            way_out = ", or lower quorum" if quorum > 1 else ""
        elif self.roster.options.min_f:
            way_out = ", or lower min_f and let the rule withstand fewer attackers"
        if _all_overflow(failures):
            return f"The same batches would overflow again. Mend the data or the workers{way_out}, then add --resume."
        advice = f"Mend or start the missing workers{way_out}, then add --resume."
        may_come = ("late",) if self.roster.caller.transport.is_static else ("late", "lost")
        if any(failure.kind in may_come and failure is not EVICTED for failure in failures):
            limits = f"patience (now {self.timeouts.patience:g} seconds) or deadline ({self.timeouts.deadline:g})"
            advice += f" If they only need longer, raise {limits}."
        return advice


def _all_overflow(failures: Collection[Failure]) -> bool:
    return bool(failures) and all(failure.overflow for failure in failures)
