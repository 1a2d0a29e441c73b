"""A server's background threads on the virtual clock, so that commits and verdicts come while later rounds go on."""

import math
from collections import deque
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from quorumsgd.launch import build_server
from quorumsgd.ps.verify import backlog
from quorumsgd.record import evaluation
from quorumsgd.worker.executor import MethodExecutor


class _Future(Future):
    def __init__(self, changed):
        super().__init__()
        self._changed = changed

    def wait(self, seconds=math.inf):
        self._changed.wait_for(self.done, seconds)

    def result(self):
        self.wait()
        return super().result()


class BackgroundThread(Executor):
    """Each job begins so many seconds after its turn has come."""

    def __init__(self, scheduler, seconds):
        self._scheduler, self._seconds, self._process = scheduler, seconds, scheduler.current.process
        self._jobs, self._changed = deque(), scheduler.condition()

    def submit(self, function, *arguments):
        future = _Future(self._changed)
        self._jobs.append((future, partial(function, *arguments)))
        if len(self._jobs) == 1:
            self._scheduler.spawn(self._process, self._work)
        return future

    def shutdown(self, cancel_futures=False):
        for future, _ in self._jobs if cancel_futures else ():
            future.cancel()
        if self._process.alive:
            self._changed.wait_for(lambda: not self._jobs, math.inf)

    def _work(self):
        while self._jobs:
            future, function = self._jobs[0]
            if future.set_running_or_notify_cancel():
                self._scheduler.sleep(self._seconds)
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
            self._jobs.popleft()
            self._changed.notify_all()


@contextmanager
def slow_audits(scheduler, seconds):
    """The server takes so long to repeat a task, and all its waits for a thread go by the virtual clock."""

    class SlowExecutor(MethodExecutor):
        def run(self, task, state):
            scheduler.sleep(seconds)
            return super().run(task, state)

    def wait(futures, seconds=math.inf):
        (future,) = futures
        future.wait(seconds)

    with (
        patch.object(build_server, "MethodExecutor", SlowExecutor),
        patch.object(backlog, "futures", SimpleNamespace(wait=wait)),
        patch.object(evaluation, "MOST_SNAPSHOTS", 10**6),  # a real semaphore would stop the clock
    ):
        yield
