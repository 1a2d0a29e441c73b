"""Notes what each end of a compressed exchange makes of it."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch

from quorumsgd.link.ef21 import Ef21Link, Ef21Service
from quorumsgd.messages import ROW
from quorumsgd.task import Result


@contextmanager
def noting_disagreements():
    """Yield a list that gains each reply whose worker had another model than its server, or meant another row."""
    disagreements, meant = [], defaultdict(list)
    encoded, decoded = Ef21Service._encoded, Ef21Link._decoded

    def on_the_worker(self, mirror, reply, version):
        reply = encoded(self, mirror, reply, version)
        if mirror.offered:
            row = self.codec.decode(mirror.offered[1], mirror.row, torch.empty_like(mirror.row))
            meant[self.worker.rank, version].append((reply.tensors, row, mirror.model["parameters"]))
        return reply

    def on_the_server(self, op, rank, reply):
        outcome, channel = decoded(self, op, rank, reply), self._channels[op]
        for sent, row, model in meant[rank, channel.version] if isinstance(outcome, Result) else ():
            is_unaltered = all(each.equal(reply.tensors[name]) for name, each in sent.items()) and row.isfinite().all()
            if is_unaltered and not (row.equal(outcome.tensors[ROW]) and model.equal(channel.model["parameters"])):
                disagreements.append((rank, channel.version))
        return outcome

    with (
        patch.object(Ef21Service, "_encoded", on_the_worker),
        patch.object(Ef21Link, "_decoded", on_the_server),
    ):
        yield disagreements
