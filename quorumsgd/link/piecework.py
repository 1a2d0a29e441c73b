"""A worker's end of a round in pieces.

Each shard first puts its pieces of the model here, each with a tag. The first shard then sends the task, which names
the model by those tags. The worker answers it without the row, and each shard gets its pieces of that. A request for
a piece of the row may bring a piece of the next model along, so that the link carries data both ways at once.
"""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quorumsgd.messages import ROW, SHARD, Answer, Delayed, Message, Scalar, error_reply
from quorumsgd.task import Spec
from quorumsgd.transport.base import Service

PARAMETERS = "parameters"
# The values of a request.
PUT, TAG = "piece.put", "piece.tag"  # the first column of the parameters that it brings, and their tag
GET, WIDTH = "piece.get", "piece.width"  # the first column of the row that it asks for, and how many
# In a simulation with informed attackers, the first shard is shown each row, and has theirs replaced by forgeries.
SHOW, REPLACE = "piece.show", "piece.replace"
TAGS = "piece.tags"  # the tensor of a task that stands for its parameters

LACKS_PIECES = "it lacks some pieces of the model, and gets them with the next request"


@dataclass
class ModelPieces:
    spec: Spec
    _numbers: Counter[str] = field(default_factory=Counter)  # that it holds, by op
    _pieces: dict[str, dict[Scalar, tuple[Scalar, Tensor]]] = field(default_factory=lambda: defaultdict(dict))
    _lock: threading.Lock = field(default_factory=threading.Lock)  # each shard's requests come on their own thread

    def take_from(self, request: Message) -> None:
        """It holds at most two models, whatever a server sends."""
        if PUT not in request.values:
            return
        op, start, parameters = request.op, request.values[PUT], request.tensors[PARAMETERS]
        with self._lock:
            _, earlier = self._pieces[op].pop(start, (None, parameters[:0]))
            self._numbers[op] += parameters.numel() - earlier.numel()
            if self._numbers[op] > 2 * self.spec.forms[op].length:
                self._pieces[op], self._numbers[op] = {}, parameters.numel()
            if parameters.numel():
                self._pieces[op][start] = request.values[TAG], parameters

    def joined(self, op: str, tags: list[int]) -> Tensor | None:
        """Return None if one is missing."""
        with self._lock:
            by_tag = dict(self._pieces[op].values())
        if len(by_tag.keys() & tags) < len(tags):
            return None
        return torch.cat([by_tag[tag].to(by_tag[tags[0]].device) for tag in tags])


@dataclass
class Piecework:
    """It passes every other request on."""

    worker: Service
    rank: int
    spec: Spec
    _rows: dict[tuple[int, str, Scalar], Tensor] = field(default_factory=dict)  # by step, op and shard of the data

    def __post_init__(self) -> None:
        self._model = ModelPieces(self.spec)

    def presence(self, server: int, present: bool) -> None:
        self.worker.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        if request.op not in self.spec.forms:
            return self.worker.handle(server, request)
        self._model.take_from(request)
        if TAGS in request.tensors:
            return self._compute(server, request)
        if GET in request.values:
            return self._piece_of_row(request)
        if REPLACE in request.values and self._key(request) in self._rows:
            self._rows[self._key(request)] = request.tensors[ROW]
        elif not request.values.keys() & {PUT, REPLACE}:
            return self.worker.handle(server, request)
        return Message(request.op, request.step)

    def _compute(self, server: int, request: Message) -> Answer:
        self._rows = {key: row for key, row in self._rows.items() if key[0] == request.step}
        self._rows.pop(self._key(request), None)
        tensors, values = dict(request.tensors), dict(request.values)
        parameters = self._model.joined(request.op, tensors.pop(TAGS).tolist())
        if parameters is None:
            return error_reply(request, LACKS_PIECES)
        values.pop(SHOW, None)
        task = replace(request, tensors={PARAMETERS: parameters, **tensors}, values=values)
        answer = self.worker.handle(server, task)
        if isinstance(answer, Delayed):
            return replace(answer, reply=self._with_row_kept(request, answer.reply))
        return self._with_row_kept(request, answer) if isinstance(answer, Message) else answer

    def _with_row_kept(self, request: Message, reply: Message) -> Message:
        """What is no row of the right length goes as it is, for the server to reject."""
        row = reply.tensors.get(ROW)
        if row is None or row.layout != torch.strided or row.shape != (self.spec.forms[request.op].length,):
            return reply
        self._rows[self._key(request)] = row
        return reply if SHOW in request.values else replace(reply, tensors={**reply.tensors, ROW: row.new_empty(0)})

    def _piece_of_row(self, request: Message) -> Message:
        row, start, width = self._rows.get(self._key(request)), request.values[GET], request.values.get(WIDTH)
        if row is None or not isinstance(start, int) or not isinstance(width, int):
            return error_reply(request, "it has no update of that step")
        return Message(request.op, request.step, {ROW: row[start : start + width]})

    def _key(self, request: Message) -> tuple[int, str, Scalar]:
        return request.step, request.op, request.values.get(SHARD, self.rank)
