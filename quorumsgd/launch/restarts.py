"""What the launcher of a local run knows of its workers' processes, in memory that all its children share."""

import mmap
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import psutil

from quorumsgd.ps.launcher import Launcher

MOST_RESTARTS = 5  # of one worker, since whatever has killed it may do so each time


class LocalLauncher(Launcher):
    def __init__(self, workers: int, staying_dead: Collection[int]) -> None:
        self._pids, self._is_starting, self._is_restartable = (_shared_integers(workers) for _ in range(3))
        self.restarts: Counter[int] = Counter()  # only the launcher keeps count
        for rank in range(workers):
            self._is_starting[rank], self._is_restartable[rank] = True, rank not in staying_dead

    def starting(self) -> set[int]:
        return {rank for rank, flag in enumerate(self._is_starting) if flag and not _is_frozen(self._pids[rank])}

    def restartable(self) -> set[int]:
        return {rank for rank, flag in enumerate(self._is_restartable) if flag}

    def may_restart(self, rank: int) -> bool:
        return bool(self._is_restartable[rank]) and self.restarts[rank] < MOST_RESTARTS

    def note_restart(self, rank: int) -> None:
        self.restarts[rank] += 1
        self._pids[rank], self._is_starting[rank] = 0, True

    def note_process(self, rank: int, pid: int) -> None:
        self._pids[rank] = pid

    def note_ready(self, rank: int) -> None:
        """The worker itself says so."""
        self._is_starting[rank] = False

    def note_gone(self, rank: int) -> None:
        self._is_starting[rank] = self._is_restartable[rank] = False


def _shared_integers(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


def _is_frozen(pid: int) -> bool:
    """A worker that has yet to be forked has the id 0."""
    with suppress(psutil.Error):
        return bool(pid) and psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
