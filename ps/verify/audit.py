"""Audits by the server: it recomputes the results of workers that are drawn in secret, and bans those who lie."""

import random
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

from quorumsgd.errors import Halted
from quorumsgd.link.base import Tasks
from quorumsgd.ps.events import workers_text
from quorumsgd.ps.roster import Banned, Roster
from quorumsgd.ps.verify.base import ClaimOf, Verifier
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.record.bans import BANS
from quorumsgd.task import Result

SECRET: random.Random = random.SystemRandom()  # workers know the run's seed


@dataclass
class Auditor(Verifier):
    replies: int  # that it recomputes each round
    recomputer: Recomputer
    roster: Roster
    thread: Executor | None  # none where the workers compute in this process, so that nothing could overlap
    _tasks: Tasks = field(default_factory=dict)
    _drawn: dict[int, Callable[[], Result]] = field(default_factory=dict)  # each gives an honest result, once ready

    def begin(self, tasks: Tasks) -> None:
        """Draw from all who are asked, and start to recompute while they compute."""
        self._tasks, self._drawn = tasks, {}
        for rank in SECRET.sample(sorted(tasks), min(self.replies, len(tasks))):
            recompute = partial(self.recomputer.result, tasks[rank])
            self._drawn[rank] = recompute if self.thread is None else self.thread.submit(recompute).result

    def verdicts(self, step: int, answered: Set[int], claim_of: ClaimOf) -> list[Banned]:
        tasks, honest = self._tasks, {rank: ready() for rank, ready in self._drawn.items()}
        self._tasks, self._drawn = {}, {}  # frees their tensors
        mismatches = {
            rank: self.recomputer.mismatch(claim_of(rank), honest[rank]) for rank in sorted(honest.keys() & answered)
        }
        # A server whose own result is wrong must ban nobody, so it goes on until one reply bears it out.
        others = sorted(answered - mismatches.keys())
        while mismatches and all(mismatches.values()) and others and self._may_ban(len(mismatches)):
            rank = others.pop(SECRET.randrange(len(others)))
            own = self.recomputer.result(tasks[rank])
            mismatches[rank] = self.recomputer.mismatch(claim_of(rank), own)
        false = {rank: mismatch.detail for rank, mismatch in sorted(mismatches.items()) if mismatch}
        if not self._may_ban(len(false)):
            raise self._doubt(step, false)
        return [Banned(rank, mismatch) for rank, mismatch in false.items()]

    def _may_ban(self, count: int) -> bool:
        return len(self.roster.banned) + count <= self.roster.options.f

    def _doubt(self, step: int, false: Mapping[int, str]) -> Halted:
        roster = self.roster
        lines = [f"  worker {rank}: {mismatch}\n" for rank, mismatch in false.items()]
        if roster.banned:
            undo = f"which deleting {roster.folder / BANS} undoes"
            lines.insert(0, f"  {workers_text(roster.banned)}: banned earlier, {undo}\n")
        return Halted(
            f"at step {step}, more than f={roster.options.f} workers have failed an audit, "
            f"so the server's own result is in doubt.\n{''.join(lines)}"
            "Check that the server has the workers' data and code, and sound hardware, or raise audit.tolerance; "
            "then add --resume. If these workers do lie, replace them or start a run with a higher f."
        )
