"""Under a vote a site is two workers, one for each model. The server sees them as one."""

from dataclasses import dataclass, replace

from quorumsgd.messages import ERROR, EXPORT, FORGE, RESTORE, Answer, Message, is_plain_op, prefixed
from quorumsgd.transport.base import Service

PLAIN_STATE = "plain-model"


@dataclass(frozen=True)
class TwinWorker:
    guarded: Service
    plain: Service

    def presence(self, server: int, present: bool) -> None:
        self.guarded.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        if request.op == EXPORT:
            return self._export(server, request)
        if request.op == RESTORE:
            return self._restore(server, request)
        op = str(request.values.get("op")) if request.op == FORGE else request.op
        return (self.plain if is_plain_op(op) else self.guarded).handle(server, request)

    def _export(self, server: int, request: Message) -> Answer:
        guarded, plain = self.guarded.handle(server, request), self.plain.handle(server, request)
        if not isinstance(guarded, Message) or guarded.op == ERROR:
            return guarded
        if not isinstance(plain, Message) or plain.op == ERROR:
            return plain
        return replace(guarded, tensors={**guarded.tensors, **prefixed(PLAIN_STATE, plain.tensors)})

    def _restore(self, server: int, request: Message) -> Answer:
        mark = f"{PLAIN_STATE}."
        plain = {name.replace(mark, "", 1): tensor for name, tensor in request.tensors.items() if mark in name}
        guarded = {name: tensor for name, tensor in request.tensors.items() if mark not in name}
        self.plain.handle(server, replace(request, tensors=plain))
        return self.guarded.handle(server, replace(request, tensors=guarded))
