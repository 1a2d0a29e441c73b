"""What the server's end of a link is."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

from torch import Tensor

from quorumsgd.errors import shown
from quorumsgd.messages import SHARD, Failure, Message, Outcome
from quorumsgd.task import Committed, Result, Task

Tasks = Mapping[int, Task]  # by the rank that computes each
Replies = Iterable[tuple[int, Outcome]]  # with their senders, as they come
Results = Iterator[tuple[int, Result | Failure]]
# For an honest row, the shortest change after which it would have arrived as a worker's did. All zeros if it has.
Gap = Callable[[Tensor], Tensor]


class Link(Committed, Protocol):
    def send(self, tasks: Tasks, whole: Collection[int] = ()) -> tuple[dict[int, Message], Tasks]:
        """Return the requests, and the tasks as the workers will decode them. `whole` are to reply without a code."""

    def receive(self, tasks: Tasks, replies: Replies) -> Results:
        """Decode the replies to these tasks."""

    def as_if_sent(self, rank: int, task: Task, result: Result) -> Result | Failure:
        """Return what would arrive if a worker that was asked for a whole row had encoded this one."""

    def gap(self, task: Task, row: Tensor) -> Gap:
        """`row` has just been received for this task, and stays as it is. The gap outlasts the round."""

    def reply_bytes(self, op: str) -> int:
        """Return the size in which a valid reply travels."""


def as_requests(tasks: Tasks) -> dict[int, Message]:
    """Workers with the same task get the very same message, which a transport then prepares once."""
    shared: dict[tuple[str, int, int | None], Message] = {}
    requests = {}
    for rank, task in tasks.items():
        other_shard = None if task.shard == rank else task.shard
        key = task.op, id(task.tensors), other_shard
        if key not in shared:
            values = task.values if other_shard is None else {**task.values, SHARD: other_shard}
            shared[key] = Message(task.op, task.step, task.tensors, values)
        requests[rank] = shared[key]
    return requests


def as_result(task: Task, reply: Outcome) -> Result | Failure:
    if isinstance(reply, Failure):
        return reply
    if reply.op != task.op:
        return Failure("rejected", f"it answers {shown(reply.op)}, not {task.op!r}", proven=True)
    if reply.step != task.step:
        return Failure("rejected", f"wrong step: it is for step {reply.step}, not {task.step}", proven=True)
    return Result(reply.tensors, reply.values)
