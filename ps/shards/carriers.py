"""A shard's end of a round in pieces: it delivers its columns of the model, and collects those of the rows."""

import secrets
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quorumsgd.hardware.devices import move
from quorumsgd.link.base import as_result
from quorumsgd.link.columns import width_of
from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.link.piecework import GET, PARAMETERS, PUT, TAG, WIDTH
from quorumsgd.messages import ROW, SHARD, Failure, Message, Scalar
from quorumsgd.ps.shards.sinks import Sink
from quorumsgd.task import Result, Task
from quorumsgd.transport.dialogues import Dialogue

LEADER = -1  # as one more recipient of the model
NOBODY = -2


def _new_tag() -> int:
    """It is drawn, so that no worker takes another process's piece for this one's."""
    return secrets.randbits(62)


class Piece(NamedTuple):
    start: int  # its first column in the whole model
    tag: int
    parameters: Tensor

    def request(self, op: str, step: int) -> Message:
        return Message(op, step, {PARAMETERS: self.parameters}, {PUT: self.start, TAG: self.tag})


@dataclass
class Carrier(ABC):
    stripe: slice
    pieces: Sequence[slice]  # within it
    connections: dict[int, int]  # a number for the present connection of each idle recipient. Its owner updates it

    @abstractmethod
    def offer(self, op: str, step: int, parameters: Tensor) -> list[Piece]:
        """Make these the parameters to deliver, and return them as they will be decoded."""

    @abstractmethod
    def delivery(self, op: str, step: int, recipient: int, shard: int) -> Dialogue:
        """It may be held on another thread."""

    @abstractmethod
    def forget(self, recipient: int, op: str) -> None:
        """What it holds is in doubt."""

    def collection(self, op: str, step: int, worker: int, shards: Sequence[int], sink: Sink) -> Dialogue:
        is_complete = False
        try:
            for piece in range(len(self.pieces)):
                while not sink.has_room(piece):
                    yield None
                for shard in [each for each in shards if each not in sink.overflows]:
                    task = Task(op, step, shard, values=self._asking_for(self.pieces[piece]))
                    reply = yield self._request_for_row(worker, task)
                    assert reply is not None
                    row = self._row_in(reply, worker, task)
                    if isinstance(row, Failure):
                        return row
                    sink.add(shard, piece, row)
            is_complete = True
            return None
        finally:
            if not is_complete:
                sink.spoil()

    @abstractmethod
    def _request_for_row(self, worker: int, task: Task) -> Message: ...

    @abstractmethod
    def _row_in(self, reply: Message, worker: int, task: Task) -> Tensor | Failure: ...

    def _asking_for(self, columns: slice) -> dict[str, Scalar]:
        return {GET: self.stripe.start + columns.start, WIDTH: width_of(columns)}


@dataclass
class _Holding:
    """What a recipient has been sent on one connection."""

    connection: int | None
    changed: deque[int]  # the pieces that it may lack
    tags: dict[int, int] = field(default_factory=dict)  # by piece


@dataclass
class PlainCarrier(Carrier):
    """A piece that a worker already holds is not sent again, so a right guess of the next model saves that time."""

    dtype: torch.dtype  # on the wire
    _offers: dict[str, dict[int, Piece]] = field(default_factory=lambda: defaultdict(dict))  # by op and index
    _holdings: dict[tuple[int, str], _Holding] = field(default_factory=dict)  # by recipient and op

    def offer(self, op: str, step: int, parameters: Tensor) -> list[Piece]:
        return [self.offer_piece(op, index, parameters[columns]) for index, columns in enumerate(self.pieces)]

    def offer_piece(self, op: str, index: int, parameters: Tensor) -> Piece:
        earlier, rounded = self._offers[op].get(index), move(parameters.to(self.dtype), "cpu")
        if earlier is None or not _have_same_bits(earlier.parameters, rounded):
            own = rounded if rounded._base is None else rounded.clone()  # or each message would copy it
            self._offers[op][index] = Piece(self.stripe.start + self.pieces[index].start, _new_tag(), own)
            for (recipient, its_op), holding in list(self._holdings.items()):
                if its_op == op:
                    holding.changed.append(index)
                if len(holding.changed) > 3 * len(self.pieces):  # it has had no task for some rounds
                    self.forget(recipient, its_op)
        return self._offers[op][index]

    def delivery(self, op: str, step: int, recipient: int, shard: int) -> Dialogue:
        while piece := self._next_for(recipient, op):
            yield piece.request(op, step)
        return None

    def forget(self, recipient: int, op: str) -> None:
        self._holdings.pop((recipient, op), None)

    def _request_for_row(self, worker: int, task: Task) -> Message:
        piece = self._next_for(worker, task.op)
        request = Message(task.op, task.step) if piece is None else piece.request(task.op, task.step)
        return replace(request, values={**request.values, **task.values, SHARD: task.shard})

    def _row_in(self, reply: Message, worker: int, task: Task) -> Tensor | Failure:
        result = as_result(task, reply)
        if isinstance(result, Failure):
            return result
        row = result.tensors.get(ROW)
        if row is None or row.shape != (task.values[WIDTH],) or row.dtype != self.dtype:
            return Failure("rejected", "a piece of its row has the wrong shape or dtype", proven=True)
        return row

    def _next_for(self, recipient: int, op: str) -> Piece | None:
        """Return the first piece that it lacks, and count that as sent."""
        connection, holding = self.connections.get(recipient), self._holdings.get((recipient, op))
        if holding is None or holding.connection != connection:
            holding = self._holdings[recipient, op] = _Holding(connection, deque(range(len(self.pieces))))
        while holding.changed:
            index = holding.changed.popleft()
            piece = self._offers[op][index]
            if holding.tags.get(index) != piece.tag:
                holding.tags[index] = piece.tag
                return piece
        return None


@dataclass
class CodedCarrier(Carrier):
    """A code is small, so the stripe travels as one piece. Both exchanges are ordinary requests of the link."""

    link: Ef21Link
    _tasks: dict[str, Task] = field(default_factory=dict)  # that bring the model, by op

    def offer(self, op: str, step: int, parameters: Tensor) -> list[Piece]:
        tag = _new_tag()
        values = {PUT: self.stripe.start, TAG: tag, WIDTH: width_of(self.stripe)}
        task = self._tasks[op] = Task(op, step, 0, {PARAMETERS: parameters}, values)
        _, decoded = self.link.send({NOBODY: task}, whole=[NOBODY])
        return [Piece(self.stripe.start, tag, decoded[NOBODY].tensors[PARAMETERS])]

    def delivery(self, op: str, step: int, recipient: int, shard: int) -> Dialogue:
        requests, _ = self.link.send({recipient: self._tasks[op]._replace(shard=shard)}, whole=[LEADER])
        return _only(requests[recipient])

    def forget(self, recipient: int, op: str) -> None:
        self.link.forget(recipient, op)

    def _request_for_row(self, worker: int, task: Task) -> Message:
        return self.link.send({worker: task._replace(tensors=self._tasks[task.op].tensors)})[0][worker]

    def _row_in(self, reply: Message, worker: int, task: Task) -> Tensor | Failure:
        ((_, result),) = self.link.receive({worker: task}, [(worker, reply)])
        return result.tensors[ROW] if isinstance(result, Result) else result


def _only(request: Message) -> Dialogue:
    yield request
    return None


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    whole_numbers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[one.itemsize]
    return one.view(whole_numbers).equal(other.view(whole_numbers))
