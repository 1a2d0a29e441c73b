"""A worker's end of `compress`. Its estimates only mirror a server's, so it has a set for each and saves none."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.compression import protocol
from quorumsgd.compression.base import Codec
from quorumsgd.hardware.devices import move
from quorumsgd.messages import (
    ROW,
    Answer,
    Delayed,
    Form,
    Message,
    Scalar,
    Tensors,
    error_reply,
    is_model,
    prefixed,
    section,
)
from quorumsgd.worker.worker import Worker


class _Unusable(Exception):
    """The request cannot be decoded."""


@dataclass
class _Mirror:
    """What one server and this worker have agreed on for one op."""

    model: Tensors = field(default_factory=dict)  # replaced and never changed, since requests hold on to it
    version: int = 0
    row: Tensor | None = None
    row_version: Scalar = None
    offered: tuple[int, Tensors] | None = None  # the last reply's version and code, which may not have counted
    in_use: threading.Lock = field(default_factory=threading.Lock)  # a dropped connection's request may still run


@dataclass
class CompressingWorker:
    worker: Worker
    codec: Codec

    def __post_init__(self) -> None:
        self._forms = self.worker.method.forms(self.worker.site.job)
        self._mirrors: dict[tuple[int, str], _Mirror] = defaultdict(_Mirror)

    def presence(self, server: int, present: bool) -> None:
        self.worker.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        version = request.values.get(protocol.VERSION)
        if not isinstance(version, int) or request.op not in self._forms:
            return self.worker.handle(server, request)
        mirror = self._mirrors[server, request.op]
        with mirror.in_use:
            try:
                self._follow_model(mirror, request, version)
                self._follow_row(mirror, request, self._forms[request.op])
            except _Unusable as problem:
                return error_reply(request, str(problem))
            tensors = {name: each for name, each in request.tensors.items() if not name.startswith("compress.")}
            values = {name: each for name, each in request.values.items() if name not in protocol.VALUES}
            answer = self.worker.handle(server, replace(request, tensors={**tensors, **mirror.model}, values=values))
            if isinstance(answer, Delayed):
                return replace(answer, reply=self._encoded(mirror, answer.reply, version))
            return self._encoded(mirror, answer, version) if isinstance(answer, Message) else answer

    def _follow_model(self, mirror: _Mirror, request: Message, version: int) -> None:
        behind = request.values.get(protocol.BEHIND)
        if not isinstance(behind, int):
            mirror.model = {name: each for name, each in request.tensors.items() if is_model(name)}
        elif not mirror.model or not 0 <= version - mirror.version <= behind:
            raise _Unusable(protocol.OUT_OF_STEP)
        else:
            model = dict(mirror.model)
            for age in reversed(range(version - mirror.version)):
                for name, estimate in model.items():
                    model[name] = self._decoded(section(protocol.model_code(age, name), request.tensors), estimate)
            mirror.model = model
        mirror.version = version

    def _decoded(self, code: Tensors, estimate: Tensor) -> Tensor:
        if estimate.ndim != 1 or not len(estimate) or estimate.dtype != self.worker.site.learner.dtype:
            raise _Unusable("the server's model is no flat vector of the job's dtype")
        if flaw := self.codec.flaw(code, len(estimate)):
            raise _Unusable(f"it cannot decode the server's model: {flaw}")
        # Fresh memory costs more than the decoding, and least in huge pages.
        out = padded_matrix(1, len(estimate), estimate.dtype)[0] if estimate.is_cpu else torch.empty_like(estimate)
        return self.codec.decode(code, estimate, out)

    def _follow_row(self, mirror: _Mirror, request: Message, form: Form) -> None:
        named, sent = request.values.get(protocol.ROW_VERSION), request.tensors.get(protocol.ROW_ESTIMATE)
        dtype, device = self.worker.site.learner.dtype, self.worker.reply_device
        if named is None:
            mirror.row = None
        elif named == protocol.ZEROS:
            mirror.row = torch.zeros(form.length, dtype=dtype, device=device)
        elif sent is not None and sent.shape == (form.length,):
            mirror.row = move(sent, device).to(dtype, copy=True)
        elif mirror.row is not None and mirror.offered is not None and named == mirror.offered[0]:
            self.codec.decode(mirror.offered[1], mirror.row, out=mirror.row)
        elif named != mirror.row_version:
            raise _Unusable(protocol.OUT_OF_STEP)
        mirror.row_version, mirror.offered = named, None

    def _encoded(self, mirror: _Mirror, reply: Message, version: int) -> Message:
        """What is no row of the right form goes as it is, for the server to reject."""
        row = reply.tensors.get(ROW)
        if mirror.row is None or row is None or (row.shape, row.dtype) != (mirror.row.shape, mirror.row.dtype):
            return reply
        code = self.codec.encode(move(row, mirror.row.device), mirror.row)
        mirror.offered = version, code
        beside = {name: each for name, each in reply.tensors.items() if name != ROW}
        return replace(reply, tensors=prefixed(protocol.ROW_CODE, code) | beside)
