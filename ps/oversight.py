"""A server's side of `status`, `evict` and `admit`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.ps.membership import Membership
from quorumsgd.record.evictions import read_evictions
from quorumsgd.record.status import StatusFile
from quorumsgd.transport.caller import Caller

log = logging.getLogger("quorumsgd")


@dataclass
class Oversight:
    folder: Path
    workers: int
    caller: Caller
    membership: Membership

    def __post_init__(self) -> None:
        self.status = StatusFile(self.folder)
        self._waiting: dict[int, str] = {}  # why the latest step that has had to wait does
        self._has_told_of_long_steps = False

    def note_wait(self, step: int, reason: str) -> None:
        if step not in self._waiting:
            log.warning(f"step {step} waits: {reason}.")
        self._waiting = {step: reason}

    def note_long_step(self, step: int) -> None:
        if not self._has_told_of_long_steps:
            log.info(f"step {step} takes longer than the deadline. Workers that are still at work are waited for.")
        self._has_told_of_long_steps = True

    def before_asking(self, step: int) -> None:
        before, evicted = self.caller.evicted, read_evictions(self.folder, self.workers)
        self.caller.evicted = evicted
        for rank in sorted(before ^ evicted):
            kind = "evicted" if rank in evicted else "admitted"
            self.membership.event(step, rank, kind, "through the run's folder")
            log.log(logging.WARNING if rank in evicted else logging.INFO, f"worker {rank} is {kind} at step {step}.")
        connected = self.caller.connected()
        states = [self.membership.state_of(rank) if rank in connected else "absent" for rank in range(self.workers)]
        self.status.write(step - 1, states, self._waiting.get(step))
