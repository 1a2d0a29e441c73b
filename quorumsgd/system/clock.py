"""The time, and waiting for it to pass. Every deadline goes through here, so that a test can make time its own.

The time stands still while this process does, as after Ctrl-Z, since a peer is not late for as long as nobody listens.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

TICK_SECONDS = 0.2
LONGEST_TICK = 0.5  # the rest of a longer gap between two readings was a pause

Result = TypeVar("Result")


class _RunningTime:
    """A thread reads it at every tick, so a longer gap shows that no thread of this process could run."""

    _is_ticking: bool

    def __init__(self) -> None:
        self._read_at, self._paused = time.monotonic(), 0.0
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    def read(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._is_ticking:
                self._paused += max(0.0, now - self._read_at - LONGEST_TICK)
            else:  # only at the first reading, so that a process that has yet to fork has no thread
                self._is_ticking = True
                threading.Thread(target=self._tick, name="clock", daemon=True).start()
            self._read_at = now
            return now - self._paused

    def _start_anew(self) -> None:
        self._lock, self._is_ticking = threading.Lock(), False

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.read()


_RUNNING_TIME = _RunningTime()


class Clock:
    def now(self) -> float:
        return _RUNNING_TIME.read()

    def countdown(self, seconds: float) -> Iterator[float]:
        """Yield the seconds that are left, for as long as any are.

        The system's timeouts go on during a pause, so a call that has timed out is made again with what is left.
        """
        end, left = self.now() + seconds, seconds
        while left > 0:
            yield left
            left = end - self.now()

    def condition(self) -> threading.Condition:
        """Return a condition whose `wait_for` goes by this clock."""
        return _Condition(self)


class _Condition(threading.Condition):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def wait_for(self, predicate: Callable[[], Result], timeout: float | None = None) -> Result:
        if timeout is None:
            return super().wait_for(predicate)
        for left in self._clock.countdown(timeout):
            if result := super().wait_for(predicate, left):
                return result
        return predicate()


def clock_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
