"""Notes what each end of a compressed exchange makes of it."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch

from quorumsgd.link.ef21 import VERSION, Ef21Link, Ef21Service
from quorumsgd.messages import ROW, SHARD, Delayed, Message, section
from quorumsgd.task import Result


@contextmanager
def noting_disagreements():
    """Yield a list that gains each reply whose worker had another model than its server, or meant another row."""
    disagreements, meant = [], defaultdict(list)
    handle, decoded = Ef21Service.handle, Ef21Link._decoded

    def on_the_worker(self, server, request):
        answer = handle(self, server, request)
        reply = answer.reply if isinstance(answer, Delayed) else answer
        if VERSION in request.values and isinstance(reply, Message) and section(ROW, reply.tensors):
            mirror = self._mirrors[server, request.op]
            estimate = mirror.rows[request.values.get(SHARD)].estimate
            row = self.codec.decode(section(ROW, reply.tensors), estimate, torch.empty_like(estimate))
            rank = getattr(self.worker, "guarded", self.worker).rank
            shard = request.values.get(SHARD, rank)
            meant[rank, shard, mirror.version].append((reply.tensors, row, mirror.model["parameters"]))
        return answer

    def on_the_server(self, task, reply, encoder):
        outcome, channel = decoded(self, task, reply, encoder), self._channels[task.op]
        rank = next((rank for rank, known in channel.known.items() if known is encoder), None)
        for sent, row, model in meant[rank, task.shard, channel.version] if isinstance(outcome, Result) else ():
            is_unaltered = all(each.equal(reply.tensors[name]) for name, each in sent.items()) and row.isfinite().all()
            if is_unaltered and not (row.equal(outcome.tensors[ROW]) and model.equal(channel.model["parameters"])):
                disagreements.append((rank, channel.version))
        return outcome

    with (
        patch.object(Ef21Service, "handle", on_the_worker),
        patch.object(Ef21Link, "_decoded", on_the_server),
    ):
        yield disagreements
