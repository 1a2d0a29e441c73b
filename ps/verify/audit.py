"""Audits by the server: it recomputes the results of workers that are drawn in secret, and bans those who lie."""

import random
from collections.abc import Set
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

from quorumsgd.link.base import Tasks
from quorumsgd.ps.roster import Banned, Roster
from quorumsgd.ps.verify.base import Verifier, doubt
from quorumsgd.ps.verify.claim import Claims
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.task import Result

SECRET: random.Random = random.SystemRandom()  # workers know the run's seed


@dataclass
class Auditor(Verifier):
    replies: int  # that it recomputes each round
    recomputer: Recomputer
    roster: Roster
    thread: Executor
    _tasks: Tasks = field(default_factory=dict)
    _drawn: dict[int, "Future[Result]"] = field(default_factory=dict)  # the honest results

    def begin(self, tasks: Tasks) -> None:
        """Draw from all who are asked, add the suspects, and start to recompute while they compute."""
        self._tasks, self._drawn = tasks, {}
        drawn = SECRET.sample(sorted(tasks), min(self.replies, len(tasks)))
        for rank in sorted({*drawn, *filter(self.recomputer.is_suspect, tasks)}):
            self._drawn[rank] = self.thread.submit(self.recomputer.result, tasks[rank])

    def verdicts(self, step: int, answered: Set[int], claims: Claims) -> list[Banned]:
        tasks, honest = self._tasks, {rank: own.result() for rank, own in self._drawn.items()}
        self._tasks, self._drawn = {}, {}  # frees their tensors
        mismatches = {
            rank: self.recomputer.mismatch(claims(rank), honest[rank]) for rank in sorted(honest.keys() & answered)
        }
        # A server whose own result is wrong must ban nobody, so it goes on until one reply bears it out.
        others = sorted(answered - mismatches.keys())
        while mismatches and all(mismatches.values()) and others and len(mismatches) <= self.roster.liars_left():
            rank = others.pop(SECRET.randrange(len(others)))
            own = self.recomputer.result(tasks[rank])
            mismatches[rank] = self.recomputer.mismatch(claims(rank), own)
        self._audits += len(mismatches)
        bans = [Banned(rank, mismatch.detail) for rank, mismatch in sorted(mismatches.items()) if mismatch]
        if len(bans) > self.roster.liars_left():
            raise doubt(self.roster, step, bans)
        return bans
