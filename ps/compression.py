"""The server's end of `compress`. It wraps the asking, so that checks, attacks and rules all see whole rows."""

import secrets
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quorumsgd.compression import protocol
from quorumsgd.compression.base import Codec
from quorumsgd.hardware.devices import move
from quorumsgd.messages import ROW, Failure, Message, Outcome, Tensors, is_model, prefixed, section
from quorumsgd.ps.estimates import Estimates
from quorumsgd.ps.matrices import ReplyMatrices
from quorumsgd.transport.caller import Ask, Caller

MOST_CODES = 64  # of the model, that one request may hold for a worker which has missed them


@dataclass
class _Channel:
    """One op's dealings with the workers. None of it is saved: a worker that is not known gets the estimates whole."""

    # It starts at random, so that no worker takes another life's version for this one's. No result depends on it.
    version: int = field(default_factory=lambda: 1 + secrets.randbits(48))
    codes: deque[Mapping[str, Tensors]] = field(default_factory=deque)  # of the model's tensors, the newest first
    sent: dict[int, tuple[int, int]] = field(default_factory=dict)  # to each rank: on which connection, which version
    row_versions: dict[int, int] = field(default_factory=dict)
    # Of the round under way:
    model: Tensors | None = None
    replies: dict[int, Tensors] = field(default_factory=dict)


@dataclass
class Compression:
    codec: Codec
    estimates: Estimates
    matrices: ReplyMatrices
    caller: Caller
    inner: Ask
    forgers: Collection[int] = ()  # attackers whose rows a relay makes here, so that their own must come whole

    def __post_init__(self) -> None:
        self._forget()
        self._bytes_sent = 0

    def begin_round(self) -> None:
        if self._loads != self.estimates.loads or any(each.model is not None for each in self._channels.values()):
            self._forget()

    def keep(self, counted: Mapping[str, Collection[int]]) -> None:
        """Move the estimates on, now that the round has succeeded with these ranks' replies to each op."""
        for op, channel in self._channels.items():
            if channel.model is None:
                continue
            for rank in counted[op]:
                estimate = self.estimates.rows[op][rank]
                self.codec.decode(channel.replies[rank], estimate, out=estimate)
                channel.row_versions[rank] = channel.version
            self.estimates.models[op], channel.model, channel.replies = channel.model, None, {}

    def ask(self, requests: Mapping[int, Message], enough: Callable[[], bool]) -> Iterator[tuple[int, Outcome]]:
        if not any(request.op in self.matrices.forms for request in requests.values()):  # a relay's own
            yield from self.inner(requests, enough)
            return
        for rank, outcome in self.inner(self._compressed(requests), enough):
            op = requests[rank].op
            if isinstance(outcome, Failure):
                if outcome.detail == protocol.OUT_OF_STEP and op in self._channels:
                    self._channels[op].sent.pop(rank, None)
                yield rank, outcome
            elif op in self._channels and rank not in self.forgers:
                yield rank, self._decoded(op, rank, outcome)
            else:
                yield rank, outcome

    def after_relay(self, relay: Ask) -> Ask:
        """Put the forged rows through the codec, so that attackers can send no more than a code can say."""

        def ask(requests: Mapping[int, Message], enough: Callable[[], bool]) -> Iterator[tuple[int, Outcome]]:
            for rank, outcome in relay(requests, enough):
                if rank in self.forgers and isinstance(outcome, Message) and requests[rank].op in self._channels:
                    outcome = self._decoded(requests[rank].op, rank, self._encoded(requests[rank].op, rank, outcome))
                yield rank, outcome

        return ask

    def take_bytes_sent(self) -> int:
        sent, self._bytes_sent = self._bytes_sent, 0
        return sent

    def bytes_of(self, reply: Message) -> int:
        """Return the size in which a decoded reply has travelled."""
        row = reply.tensors.get(ROW)
        return reply.nbytes if row is None else reply.nbytes - row.nbytes + self.codec.nbytes(len(row))

    def _forget(self) -> None:
        self._loads, self._channels = self.estimates.loads, {op: _Channel() for op in self.estimates.rows}

    def _compressed(self, requests: Mapping[int, Message]) -> dict[int, Message]:
        """Workers that stand alike get the very same message, which a transport then hashes once."""
        compressed, connections = dict(requests), self.caller.idle_connections()
        shared: dict[tuple[int, int | None, int | None], Message] = {}
        for rank, request in requests.items():
            if (channel := self._channels.get(request.op)) is None:
                continue
            if channel.model is None:
                self._next_version(channel, request)
            connection, version = channel.sent.get(rank, (None, 0))
            is_known = connection is not None and connection == connections.get(rank, connection)
            behind = channel.version - version if is_known and channel.version - version <= len(channel.codes) else None
            row_version, estimate = self._row_estimate(channel, request.op, rank, is_known or rank not in connections)
            if (key := (id(request), behind, row_version)) not in shared:
                shared[key] = self._request(channel, request, behind, row_version)
            compressed[rank] = shared[key]
            if estimate is not None:
                compressed[rank] = replace(
                    shared[key], tensors={**shared[key].tensors, protocol.ROW_ESTIMATE: estimate}
                )
            if rank in connections:
                channel.sent[rank] = connections[rank], channel.version
        self._bytes_sent = sum(compressed[rank].nbytes for rank in compressed.keys() & connections.keys())
        return compressed

    def _next_version(self, channel: _Channel, request: Message) -> None:
        model = {name: each for name, each in request.tensors.items() if is_model(name)}
        channel.version += 1
        if estimates := self.estimates.models[request.op]:
            codes = {name: self.codec.encode(model[name], estimate) for name, estimate in estimates.items()}
            model = {
                name: self.codec.decode(codes[name], each, torch.empty_like(each)) for name, each in estimates.items()
            }
            code_bytes = sum(self.codec.nbytes(len(each)) for each in model.values())
            worth_sending = sum(each.nbytes for each in model.values()) // code_bytes
            channel.codes = deque([codes, *channel.codes][: max(1, min(worth_sending, MOST_CODES))])
        channel.model = model

    def _row_estimate(self, channel: _Channel, op: str, rank: int, has_it: bool) -> tuple[int | None, Tensor | None]:
        """Return the version of the estimate that a worker's code must apply to, and a copy if it needs one."""
        if rank in self.forgers:
            return None, None
        if has_it and rank in channel.row_versions:
            return channel.row_versions[rank], None
        estimate = self.estimates.rows[op][rank]
        if has_it:  # it cannot be reached, so nothing is made for it
            return -channel.version, None
        channel.row_versions[rank] = -channel.version if estimate.any() else protocol.ZEROS
        return channel.row_versions[rank], None if channel.row_versions[rank] == protocol.ZEROS else estimate.clone()

    def _request(self, channel: _Channel, plain: Message, behind: int | None, row_version: int | None) -> Message:
        assert channel.model is not None
        tensors = {name: each for name, each in plain.tensors.items() if not is_model(name)}
        if behind is None:
            tensors |= channel.model
        for age in range(behind or 0):
            for name, code in channel.codes[age].items():
                tensors |= prefixed(protocol.model_code(age, name), code)
        values = {protocol.VERSION: channel.version, protocol.BEHIND: behind, protocol.ROW_VERSION: row_version}
        return replace(plain, tensors=tensors, values={**plain.values, **values})

    def _encoded(self, op: str, rank: int, reply: Message) -> Message:
        estimate, row = self.estimates.rows[op][rank], reply.tensors.get(ROW)
        if row is None or (row.shape, row.dtype) != (estimate.shape, estimate.dtype):
            return reply
        code = prefixed(protocol.ROW_CODE, self.codec.encode(move(row, estimate.device), estimate))
        return replace(reply, tensors=code | {name: each for name, each in reply.tensors.items() if name != ROW})

    def _decoded(self, op: str, rank: int, reply: Message) -> Outcome:
        code, estimate = section(protocol.ROW_CODE, reply.tensors), self.estimates.rows[op][rank]
        if ROW in reply.tensors:
            return Failure("rejected", "its row is not compressed, or has the wrong shape", proven=True)
        if flaw := self.codec.flaw(code, len(estimate)):
            return Failure("rejected", flaw, proven=True)
        self._channels[op].replies[rank] = code
        row = self.codec.decode(code, estimate, out=self.matrices.of(op)[ROW][rank])
        beside = {name: each for name, each in reply.tensors.items() if not name.startswith(f"{protocol.ROW_CODE}.")}
        return replace(reply, tensors={ROW: row, **beside})
