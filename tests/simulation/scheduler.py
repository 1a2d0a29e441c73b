"""A virtual clock. Tasks are threads of which only one runs at a time, so that a seed decides all that happens."""

import heapq
import math
import threading
from itertools import count

from quorumsgd.system.clock import Clock


class Killed(BaseException):
    """Raised in a task, where it waits, once its process has been killed."""


class Hang(AssertionError):
    pass


class Process:
    def __init__(self, name):
        self.name, self.alive, self.frozen_until, self.tasks = name, True, 0.0, []


class _Thread:
    """Starting a thread costs more than most tasks do, so they are reused."""

    idle = []

    def __init__(self):
        self.turn, self.body = threading.Lock(), None
        self.turn.acquire()
        self.real = threading.Thread(target=self._serve, daemon=True)
        self.real.start()

    def _serve(self):
        while self.turn.acquire():
            self.body()


class _Task:
    def __init__(self, process):
        self.process, self.thread = process, _Thread.idle.pop() if _Thread.idle else _Thread()
        self.sleeps = 0  # so that a call to wake it from an earlier sleep is ignored


class Scheduler(Clock):
    def __init__(self):
        self.time, self.current = 0.0, None
        self._agenda, self._order, self._failure = [], count(), None
        self._turn = threading.Lock()
        self._turn.acquire()

    def now(self):
        return self.time

    def running(self):
        """Return the task that calls this, or None if an action does."""
        task = self.current
        return task if task and task.thread.real is threading.current_thread() else None

    def condition(self):
        return _Condition(self)

    def after(self, seconds, action):
        if seconds < math.inf:
            heapq.heappush(self._agenda, (self.time + max(0, seconds), next(self._order), action))

    def spawn(self, process, function):
        task = _Task(process)

        def body():
            try:
                if process.alive:
                    function()
            except Killed:
                pass
            except BaseException as error:
                self._failure = self._failure or error
            task.sleeps += 1
            process.tasks.remove(task)
            _Thread.idle.append(task.thread)
            self._turn.release()

        task.thread.body = body
        process.tasks.append(task)
        self.wake(task)

    def sleep(self, seconds):
        """Give way until that time has passed, or until someone wakes this task."""
        task = self.current
        if task.process.alive:
            self.wake(task, seconds)
            self._turn.release()
            task.thread.turn.acquire()
        if not task.process.alive:
            raise Killed

    def wake(self, task, seconds=0):
        sleeps = task.sleeps
        self.after(seconds, lambda: task.sleeps == sleeps and self._resume(task))

    def kill(self, process):
        """Call it from an action, and not from a task."""
        process.alive = False
        for task in list(process.tasks):
            self._resume(task)

    def run(self, until, seconds):
        """Go on until the condition holds, which it must within so many virtual seconds."""
        end = self.time + seconds
        while not until():
            if not self._agenda or self._agenda[0][0] > end:
                raise Hang(f"nothing ends the wait at {self.time:.1f} s")
            self.time, _, action = heapq.heappop(self._agenda)
            action()
            if self._failure:
                raise self._failure

    def _resume(self, task):
        if task.process.alive and task.process.frozen_until > self.time:
            self.wake(task, task.process.frozen_until - self.time)
            return
        task.sleeps += 1
        self.current = task
        task.thread.turn.release()
        self._turn.acquire()


class _Condition:
    """It needs no lock, since a task runs alone until it waits."""

    def __init__(self, scheduler):
        self._scheduler, self._waiting = scheduler, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait(self, seconds):
        self._waiting.append(task := self._scheduler.current)
        try:
            self._scheduler.sleep(seconds)
        finally:
            self._waiting.remove(task)

    def wait_for(self, predicate, seconds):
        end = self._scheduler.time + seconds
        while not predicate() and self._scheduler.time < end:
            self.wait(max(end - self._scheduler.time, 1e-9))
        return predicate()

    def notify_all(self):
        for task in self._waiting:
            self._scheduler.wake(task)
