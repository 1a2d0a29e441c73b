"""The calls from a joined site's worker to the user's process, with both ends."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quorumsgd.compute.evaluate import Marks
from quorumsgd.data.held_out import TEST
from quorumsgd.messages import Message, Tensors, are_equal
from quorumsgd.system.processes import error_report, reported_error
from quorumsgd.task import Result, State, Task
from quorumsgd.transport.gateways.channel import Channel, Note
from quorumsgd.transport.pieces import Limit
from quorumsgd.worker.own_loop import OwnLoop, Terms

log = logging.getLogger("quorumsgd")

_ANY_SIZE = Limit(sys.maxsize)  # the worker has bounded what a server may send


@dataclass(frozen=True)
class LoopCaller:
    """The worker's end. It is an `Executor`, and the worker makes one call at a time."""

    channel: Channel
    _latest: dict[str, tuple[Task, Result]] = field(default_factory=dict)  # by op

    def begin(self, terms: Terms) -> None:
        self.channel.send({"call": "begin", "terms": terms})
        self.channel.receive()

    def run(self, task: Task, state: State) -> tuple[Result, State]:
        """A server that resumes asks again, and a second `train` would move the user's optimizer and data on twice."""
        earlier, result = self._latest.get(task.op, (None, Result()))
        if earlier is None or earlier.step != task.step or not are_equal(earlier.tensors, task.tensors):
            self.channel.send({"call": "run"}, message=Message(task.op, task.step, task.tensors))
            reply = self.channel.receive_message(self.channel.receive()[0], _ANY_SIZE)
            result = Result(reply.tensors, reply.values)
            self._latest[task.op] = task, result
        return result, state

    def marks_of(self, name: str, model: Tensors, part: str) -> Marks | None:
        if part != TEST:
            return None
        self.channel.send({"call": "marks"}, message=Message(name, 0, model))
        marks = self.channel.receive()[0]["marks"]
        return None if marks is None else Marks(*marks)

    def finish(self, name: str, model: Tensors) -> None:
        self.channel.send({"call": "finish"}, message=Message(name, 0, model))

    def fail(self, error: Exception) -> None:
        self.channel.send({"call": "fail", **error_report(error)})


class LogToCaller(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send({"call": "log", "level": record.levelno, "text": record.getMessage()})


def answer_calls(channel: Channel, new_loop: Callable[[Terms], OwnLoop]) -> bool:
    """The user's end. Return True once the final model is in place, and False if the worker has gone before that."""
    try:
        note, _ = _next_call(channel)
        loop = new_loop(Terms(*note["terms"]))
        channel.send({})
        while True:
            note, request = _next_call(channel)
            if note["call"] == "finish":
                loop.finish(request.op, request.tensors)
                return True
            if note["call"] == "marks":
                channel.send({"marks": loop.marks(request.op, request.tensors)})
            else:
                result, _ = loop.run(Task(request.op, request.step, 0, request.tensors), {})
                channel.send({}, message=Message(request.op, request.step, *result))
    except ConnectionError:  # one from the user's code has become a RunError
        return False


def _next_call(channel: Channel) -> tuple[Note, Any]:
    while True:
        note, _ = channel.receive()
        if note["call"] == "fail":
            raise reported_error(note)
        if note["call"] != "log":
            return note, channel.receive_message(note, _ANY_SIZE) if "outline" in note else None
        log.log(note["level"], note["text"])
