"""The link of `compress`: both ends keep estimates of the model and of each row, and send codes of the differences.

Each time that a server asks an op, the workers' estimate of its model gets a new version. A request holds that estimate
whole, or else the codes of the versions that its worker lacks. A reply holds a code in place of the row. It applies to
the estimate of that row which the request names: by the version of the last reply that has counted.

A row's estimate belongs to its shard, so a code is the same whoever computes it. A worker that takes a shard over gets
that estimate whole, once.
"""

import secrets
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.hardware.devices import copy_into, move
from quorumsgd.link.base import Gap, Replies, Results, Tasks, as_requests, as_result
from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.piecework import WIDTH
from quorumsgd.messages import (
    ROW,
    SHARD,
    Answer,
    Delayed,
    Failure,
    Message,
    Scalar,
    Tensors,
    error_reply,
    is_model,
    prefixed,
    section,
)
from quorumsgd.task import Counted, Result, Spec, Task, with_tensors
from quorumsgd.transport.base import Service

# The values of a request.
VERSION = "compress.version"
BEHIND = "compress.behind"  # how many versions' codes it holds; None if it holds the model whole
ROW_VERSION = "compress.row"  # None asks for the row whole
ZEROS = 0  # the version of an estimate that is all zeros

# The tensors of a request, beside the model or its codes.
ROW_ESTIMATE = "compress.estimate"  # for a worker that may not have the one that the request names
KEEP = "compress.keep"  # the other workers' shards whose estimates it is to keep; it frees the rest

OUT_OF_STEP = "it lacks the estimates that the compressed request builds on, and gets them with the next"
MOST_CODES = 64  # of the model, that one request may hold for a worker which has missed them


@dataclass
class _Known:
    """What a worker has been sent on one connection."""

    connection: int
    version: int  # of the model
    rows: dict[int, int] = field(default_factory=dict)  # by shard, the version by which it knows the current estimate


class _Reply(NamedTuple):
    code: Tensors
    encoder: _Known | None  # None if the server has made the code


@dataclass
class _Channel:
    """One op's dealings with the workers. None of it is saved: a worker that is not known gets the estimates whole."""

    # It starts at random, so that no worker takes another process's version for this one's. No result depends on it.
    version: int = field(default_factory=lambda: 1 + secrets.randbits(48))
    codes: deque[Mapping[str, Tensors]] = field(default_factory=deque)  # of the model's tensors, the newest first
    known: dict[int, _Known] = field(default_factory=dict)  # by rank
    # Of the round under way:
    model: Tensors | None = None
    replies: dict[int, _Reply] = field(default_factory=dict)  # by shard, the last that was decoded

    def note_sending(self, rank: int, connection: int | None) -> int | None:
        """Return how many versions of the model the worker lacks, or None if it needs the model whole.

        Without a connection the request is not expected to go out, so the worker learns nothing.
        """
        known = self.known.get(rank)
        if known is None or connection not in (None, known.connection):
            if connection is not None:
                self.known[rank] = _Known(connection, self.version)
            return None
        behind = self.version - known.version
        if connection is not None:
            known.version = self.version
        return behind if behind <= len(self.codes) else None

    def rows_of(self, rank: int) -> dict[int, int]:
        return self.known[rank].rows if rank in self.known else {}

    def note_counted(self, shards: Set[int]) -> None:
        """Only the worker whose code has counted can work out a shard's next estimate."""
        for known in self.known.values():
            known.rows = {shard: version for shard, version in known.rows.items() if shard not in shards}
        for shard in shards:
            encoder = self.replies[shard].encoder
            if encoder is not None:
                encoder.rows[shard] = self.version


@dataclass
class Ef21Link:
    """The server's end. Checks, attacks and rules all see whole rows."""

    spec: Spec
    codec: Codec
    device: torch.device
    idle_connections: Callable[[], Mapping[int, int]]  # of the workers that a request would go out to now
    row_buffer: Callable[[str, int], Tensor]  # where the row of an op and a shard is decoded to

    def __post_init__(self) -> None:
        self._rows = {
            op: torch.zeros(self.spec.workers, form.length, dtype=self.spec.dtype, device=self.device)
            for op, form in self.spec.forms.items()
            if form.segments
        }
        self._models: dict[str, Tensors] = {op: {} for op in self._rows}  # they are sent, so never changed in place
        self._channels = {op: _Channel() for op in self._rows}
        self._asked_whole: Collection[int] = ()

    def send(self, tasks: Tasks, whole: Collection[int] = ()) -> tuple[dict[int, Message], Tasks]:
        self._asked_whole = whole
        decoded = with_tensors(tasks, self._with_estimated_model)
        plain_requests, connections = as_requests(decoded), self.idle_connections()
        requests = dict(plain_requests)
        shared: dict[tuple[int, int | None, int | None], Message] = {}
        for rank, plain in plain_requests.items():  # also one that is away, since it may be back when they go out
            channel = self._channels.get(plain.op)
            if channel is None:
                continue
            behind = channel.note_sending(rank, connections.get(rank))
            row_version, own = self._row_estimate(rank, tasks[rank], is_away=rank not in connections)
            others = sorted(channel.rows_of(rank).keys() - {rank, tasks[rank].shard})
            if others:
                own[KEEP] = torch.tensor(others)
            key = id(plain), behind, row_version
            if key not in shared:
                shared[key] = _compressed(plain, channel, behind, row_version)
            requests[rank] = replace(shared[key], tensors={**shared[key].tensors, **own}) if own else shared[key]
        return requests, decoded

    def receive(self, tasks: Tasks, replies: Replies) -> Results:
        for rank, reply in replies:
            task = tasks[rank]
            channel, result = self._channels.get(task.op), as_result(task, reply)
            if channel and isinstance(result, Failure) and result.detail == OUT_OF_STEP:
                self.forget(rank, task.op)
            if channel and isinstance(result, Result) and rank not in self._asked_whole:
                result = self._decoded(task, result, channel.known.get(rank))
            yield rank, result

    def forget(self, rank: int, op: str) -> None:
        """That worker gets the estimates whole with its next request."""
        self._channels[op].known.pop(rank, None)

    def as_if_sent(self, rank: int, task: Task, result: Result) -> Result | Failure:
        if task.op not in self._channels:
            return result
        tensors = _with_row_encoded(self.codec, result.tensors, self._rows[task.op][task.shard])
        return self._decoded(task, result._replace(tensors=tensors), encoder=None)

    def gap(self, task: Task, row: Tensor) -> Gap:
        if task.op not in self._channels:
            return row.sub
        code, estimate = self.code_and_estimate(task.op, task.shard)
        return partial(self.codec.gap, {name: part.clone() for name, part in code.items()}, estimate=estimate.clone())

    def code_and_estimate(self, op: str, shard: int) -> tuple[Tensors, Tensor]:
        """Return the code that has just been received for a shard, and what it applies to. Both last until `commit`."""
        return self._channels[op].replies[shard].code, self._rows[op][shard]

    def reply_bytes(self, op: str) -> int:
        form = self.spec.forms[op]
        code_bytes = self.codec.nbytes(form.length) if form.segments else 0
        return code_bytes + sum(form.beside.values()) * self.spec.dtype.itemsize

    def commit(self, counted: Counted) -> None:
        for op, channel in self._channels.items():
            if channel.model is None or op not in counted:
                continue
            for shard in counted[op]:
                estimate = self._rows[op][shard]
                self.codec.decode(channel.replies[shard].code, estimate, out=estimate)
            channel.note_counted(set(counted[op]))
            self._models[op], channel.model, channel.replies = channel.model, None, {}

    def state_dict(self) -> Tensors:
        state = {f"{op}.rows": matrix.to("cpu", copy=True) for op, matrix in self._rows.items()}
        for op, model in self._models.items():
            state |= prefixed(f"{op}.model", {name: each.to("cpu", copy=True) for name, each in model.items()})
        return state

    def load_state_dict(self, state: Tensors) -> None:
        for op, matrix in self._rows.items():
            stored = state[f"{op}.rows"]
            copy_into(matrix.zero_()[: len(stored)], stored)  # a resume may add workers
            model = section(f"{op}.model", state)
            self._models[op] = {name: move(each, self.device).clone() for name, each in model.items()}
            self._channels[op] = _Channel()  # no worker is known to have these

    def _with_estimated_model(self, task: Task) -> Tensors:
        channel = self._channels.get(task.op)
        if channel is None:
            return task.tensors
        if channel.model is None:
            channel.model = self._next_version(channel, task)
        return {**task.tensors, **channel.model}

    def _next_version(self, channel: _Channel, task: Task) -> Tensors:
        channel.version += 1
        estimates = self._models[task.op]
        if not estimates:
            return {name: each for name, each in task.tensors.items() if is_model(name)}
        codes = {name: self.codec.encode(task.tensors[name], estimate) for name, estimate in estimates.items()}
        model = {name: self.codec.decode(codes[name], each, torch.empty_like(each)) for name, each in estimates.items()}
        code_bytes = sum(self.codec.nbytes(len(each)) for each in model.values())
        worth_sending = sum(each.nbytes for each in model.values()) // code_bytes
        channel.codes = deque([codes, *channel.codes][: max(1, min(worth_sending, MOST_CODES))])
        return model

    def _row_estimate(self, rank: int, task: Task, is_away: bool) -> tuple[int | None, dict[str, Tensor]]:
        """Return the version of the estimate that a worker's code must apply to, and a copy if it needs one."""
        channel, estimate = self._channels[task.op], self._rows[task.op][task.shard]
        rows = channel.rows_of(rank)
        if rank in self._asked_whole:
            rows.pop(task.shard, None)
            return None, {}
        if task.shard in rows:
            return rows[task.shard], {}
        if is_away:  # no copy is made for it, so if it does come it is out of step
            return -channel.version, {}
        if not estimate.any():
            rows[task.shard] = ZEROS
            return ZEROS, {}
        rows[task.shard] = -channel.version
        return -channel.version, {ROW_ESTIMATE: estimate.clone()}

    def _decoded(self, task: Task, result: Result, encoder: _Known | None) -> Result | Failure:
        code, estimate = section(ROW, result.tensors), self._rows[task.op][task.shard]
        if ROW in result.tensors:
            return Failure("rejected", "its row is not compressed, or has the wrong shape", proven=True)
        if flaw := self.codec.flaw(code, len(estimate)):
            return Failure("rejected", flaw, proven=True)
        self._channels[task.op].replies[task.shard] = _Reply(code, encoder)
        row = self.codec.decode(code, estimate, out=self.row_buffer(task.op, task.shard))
        beside = {name: each for name, each in result.tensors.items() if not name.startswith(f"{ROW}.")}
        return result._replace(tensors={ROW: row, **beside})


class _Unusable(Exception):
    """The request cannot be decoded."""


@dataclass
class _RowMirror:
    """A worker's copy of the estimate of one shard's row."""

    estimate: Tensor | None = None
    version: Scalar = None
    offered: tuple[int, Tensors] | None = None  # the last reply's version and code, which may not have counted


@dataclass
class _Mirror:
    """What one server and this worker have agreed on for one op."""

    model: Tensors = field(default_factory=dict)  # replaced and never changed, since requests hold on to it
    version: int = 0
    rows: dict[Scalar, _RowMirror] = field(default_factory=dict)  # by shard, with None for its own
    in_use: threading.Lock = field(default_factory=threading.Lock)  # a dropped connection's request may still run

    def row_for(self, request: Message) -> _RowMirror:
        """Also free the estimates of the shards that have gone to other workers."""
        shard = request.values.get(SHARD)
        others = request.tensors[KEEP].flatten().tolist() if KEEP in request.tensors else []
        kept = {None, shard, *others}
        self.rows = {each: row for each, row in self.rows.items() if each in kept}
        return self.rows.setdefault(shard, _RowMirror())


@dataclass
class Ef21Service:
    """A worker's end. Its estimates only mirror a server's, so it has a set for each and saves none."""

    worker: Service
    spec: Spec
    codec: Codec
    device: torch.device  # of its replies
    _mirrors: dict[tuple[int, str], _Mirror] = field(default_factory=lambda: defaultdict(_Mirror))

    def presence(self, server: int, present: bool) -> None:
        self.worker.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        version = request.values.get(VERSION)
        if not isinstance(version, int) or request.op not in self.spec.forms:
            return self.worker.handle(server, request)
        mirror = self._mirrors[server, request.op]
        with mirror.in_use:
            row = mirror.row_for(request)
            try:
                self._follow_model(mirror, request, version)
                self._follow_row(row, request)
            except _Unusable as problem:
                return error_reply(request, str(problem))
            tensors = {name: each for name, each in request.tensors.items() if not name.startswith("compress.")}
            values = {name: each for name, each in request.values.items() if not name.startswith("compress.")}
            answer = self.worker.handle(server, replace(request, tensors={**tensors, **mirror.model}, values=values))
            if isinstance(answer, Delayed):
                return replace(answer, reply=self._encoded(row, answer.reply, version))
            return self._encoded(row, answer, version) if isinstance(answer, Message) else answer

    def _follow_model(self, mirror: _Mirror, request: Message, version: int) -> None:
        behind = request.values.get(BEHIND)
        if not isinstance(behind, int):
            mirror.model = {name: each for name, each in request.tensors.items() if is_model(name)}
        elif not mirror.model or not 0 <= version - mirror.version <= behind:
            raise _Unusable(OUT_OF_STEP)
        else:
            model = dict(mirror.model)
            for age in reversed(range(version - mirror.version)):
                for name, estimate in model.items():
                    model[name] = self._decoded(section(_model_code(age, name), request.tensors), estimate)
            mirror.model = model
        mirror.version = version

    def _decoded(self, code: Tensors, estimate: Tensor) -> Tensor:
        if estimate.ndim != 1 or not len(estimate) or estimate.dtype != self.spec.dtype:
            raise _Unusable("the server's model is no flat vector of the job's dtype")
        if flaw := self.codec.flaw(code, len(estimate)):
            raise _Unusable(f"it cannot decode the server's model: {flaw}")
        # Fresh memory costs more than the decoding, and least in huge pages.
        out = padded_matrix(1, len(estimate), estimate.dtype)[0] if estimate.is_cpu else torch.empty_like(estimate)
        return self.codec.decode(code, estimate, out)

    def _follow_row(self, mirror: _RowMirror, request: Message) -> None:
        named, sent = request.values.get(ROW_VERSION), request.tensors.get(ROW_ESTIMATE)
        length = min(self.spec.forms[request.op].length, int(request.values.get(WIDTH) or sys.maxsize))
        if named is None:
            mirror.estimate = None
        elif named == ZEROS:
            mirror.estimate = torch.zeros(length, dtype=self.spec.dtype, device=self.device)
        elif sent is not None and sent.shape == (length,):
            mirror.estimate = move(sent, self.device).to(self.spec.dtype, copy=True)
        elif mirror.estimate is not None and mirror.offered is not None and named == mirror.offered[0]:
            self.codec.decode(mirror.offered[1], mirror.estimate, out=mirror.estimate)
        elif named != mirror.version:
            raise _Unusable(OUT_OF_STEP)
        mirror.version, mirror.offered = named, None

    def _encoded(self, mirror: _RowMirror, reply: Message, version: int) -> Message:
        if mirror.estimate is None:
            return reply
        tensors = _with_row_encoded(self.codec, reply.tensors, mirror.estimate)
        if tensors is not reply.tensors:
            mirror.offered = version, section(ROW, tensors)
        return replace(reply, tensors=tensors)


def _compressed(plain: Message, channel: _Channel, behind: int | None, row_version: int | None) -> Message:
    tensors = {name: each for name, each in plain.tensors.items() if behind is None or not is_model(name)}
    for age in range(behind or 0):
        for name, code in channel.codes[age].items():
            tensors |= prefixed(_model_code(age, name), code)
    values = {VERSION: channel.version, BEHIND: behind, ROW_VERSION: row_version}
    return replace(plain, tensors=tensors, values={**plain.values, **values})


def _model_code(age: int, name: str) -> str:
    """Return the prefix of a code's parts in a request. The newest has age 0."""
    return f"compress.{age}#{name}#"


def _with_row_encoded(codec: Codec, tensors: Tensors, estimate: Tensor) -> Tensors:
    """What is no row of the right form goes as it is, for the server to reject."""
    row = tensors.get(ROW)
    if row is None or (row.shape, row.dtype) != (estimate.shape, estimate.dtype):
        return tensors
    code = codec.encode(move(row, estimate.device), estimate)
    return prefixed(ROW, code) | {name: each for name, each in tensors.items() if name != ROW}
