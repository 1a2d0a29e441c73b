"""A worker's result as an audit holds it, and what the audit finds."""

from typing import NamedTuple

from quorumsgd.link.base import Gap, Link
from quorumsgd.messages import ROW
from quorumsgd.ps.replies import Gathered
from quorumsgd.task import Result, Task


class Claim(NamedTuple):
    """It has its own copy of the tensors, so it may be checked rounds later."""

    worker: int
    task: Task  # as the worker has decoded it
    result: Result  # as the server has decoded it
    gap: Gap

    @classmethod
    def of(cls, worker: int, task: Task, gathered: Gathered, link: Link) -> "Claim":
        """Call it before the link commits."""
        tensors = {name: tensor.clone() for name, tensor in gathered.tensors_of(task.shard).items()}
        return cls(worker, task, Result(tensors, gathered.values[task.shard]), link.gap(task, tensors[ROW]))


class Mismatch(NamedTuple):
    detail: str
    since: int | None = None  # if the evidence has added up over many audits, the step at which it began to
