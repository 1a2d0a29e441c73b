"""Misbehaviour that the registry's attacks cannot express. Each function runs first in a worker's process."""

import os
import pickle

import torch

from quorumsgd.transport import credentials
from quorumsgd.transport.frames import Frame
from quorumsgd.transport.tensorpipe.session import REPLY, Session


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def another_protocol():
    credentials.PROTOCOL += 1


def hostile_replies():
    """From step 2 on, send each kind of bad frame once. Those that a worker can seal are sealed."""
    honest_seal, sent = Session.seal, []

    def seal(session, frame, direction, number):
        def sealed(header, tensors):
            return honest_seal(session, Frame(header, tensors), REPLY, number)

        header, tensors = frame
        good = honest_seal(session, frame, direction, number)
        if not header.startswith(b'["grad"'):
            return good
        sent.append(good)
        forgeries = [
            lambda: Frame(pickle.dumps(MakesAFolder()), []),
            lambda: sealed(pickle.dumps(MakesAFolder()), []),
            lambda: sealed(b"[" * 100_000, []),
            lambda: sealed(b" " * 2**21 + header, tensors),
            lambda: Frame(good.data, [good.tensors[0] + 1]),
            lambda: sent[0],
            lambda: Frame(good.data, [torch.ones(1).expand(2**40)]),
            lambda: Frame(good.data, [tensors[0].to_sparse()]),
            lambda: sealed(header, [tensors[0].double()]),
            lambda: sealed(header.replace(b'"loss": ', b'"loss": 1e300, "was": '), tensors),
        ]
        return forgeries[len(sent) - 2]() if 0 <= len(sent) - 2 < len(forgeries) else good

    Session.seal = seal
