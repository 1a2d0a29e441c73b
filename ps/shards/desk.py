"""The service at which the first shard takes what the others send of their own accord."""

import secrets
from concurrent.futures import Future
from weakref import WeakValueDictionary

import torch

from quorumsgd.link.piecework import ModelPieces
from quorumsgd.messages import Answer, Message, Tensors, error_reply
from quorumsgd.ps.shards.orders import EVIDENCE, SUM
from quorumsgd.ps.shards.sums import Abandoned, Adder
from quorumsgd.task import Spec


class Desk:
    def __init__(self, shards: int, spec: Spec) -> None:
        self.adder, self.model, self._shards = Adder(shards), ModelPieces(spec), shards
        self._awaited: WeakValueDictionary[tuple[int, int], Future[Tensors]] = WeakValueDictionary()

    def expect_evidence(self) -> tuple[int, list[Future[Tensors]]]:
        """Return a number for it, and what each other shard will send. An audit that is dropped frees that."""
        number, futures = secrets.randbits(60), [Future[Tensors]() for _ in range(1, self._shards)]
        self._awaited.update({(number, owner): future for owner, future in enumerate(futures, 1)})
        return number, futures

    def presence(self, server: int, present: bool) -> None: ...

    def handle(self, server: int, request: Message) -> Answer:
        if request.op == SUM:
            return self._add(server, request)
        if request.op != EVIDENCE:
            self.model.take_from(request)
        elif (future := self._awaited.pop((request.step, server), None)) is not None:
            future.set_result(request.tensors)
        return Message(request.op, request.step)

    def _add(self, server: int, request: Message) -> Message:
        try:
            total = self.adder.total(request.step, server, request.tensors[SUM].numpy())
        except Abandoned as error:
            return error_reply(request, error.what_happened)
        return Message(SUM, request.step, {SUM: torch.from_numpy(total)})
