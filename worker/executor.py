"""Runs a training method's half of a task, on a worker or on a server that audits it."""

from collections.abc import Callable
from dataclasses import dataclass

from quorumsgd.methods.base import Method, Site
from quorumsgd.task import Result, State, Task


@dataclass(frozen=True)
class MethodExecutor:
    method: Method
    site_of: Callable[[int], Site]  # by shard

    def run(self, task: Task, state: State) -> tuple[Result, State]:
        state = dict(state)
        return self.method.handle(self.site_of(task.shard).at(task.step), task, state), state
