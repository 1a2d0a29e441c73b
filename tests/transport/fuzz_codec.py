"""Fuzzes all that a worker with a valid key controls. After `pip install atheris`:

python -m tests.transport.fuzz_codec -max_total_time=60
"""

import sys
from contextlib import suppress

import atheris
import torch

with atheris.instrument_imports(include=["quorumsgd"]):
    from quorumsgd.messages import Message
    from quorumsgd.transport.base import as_outcome
    from quorumsgd.transport.frames import Frame, Refused
    from quorumsgd.transport.tensorpipe.session import REPLY, Session
    from tests.transport.replies import failure_of

SESSION, REQUEST = Session(b"k" * 32, b""), Message("grad", 1)
TEMPLATE = b'["grad", 1, ["row"], {"loss": 1.5, "seconds": 2}]'
TENSORS = [torch.ones(3), torch.ones(3, 1), torch.ones(0), torch.tensor(1), torch.ones(3).bool(), torch.ones(3) / 0]


def one_input(data):
    source = atheris.FuzzedDataProvider(data)
    start, length = source.ConsumeIntInRange(0, len(TEMPLATE)), source.ConsumeIntInRange(0, len(TEMPLATE))
    tensors = [source.PickValueInList(TENSORS) for _ in range(source.ConsumeIntInRange(0, 2))]
    plain = Frame(TEMPLATE[:start] + source.ConsumeBytes(4096) + TEMPLATE[start + length :], tensors)
    for frame in (Frame(data, tensors), SESSION.seal(plain, REPLY, 1)):
        with suppress(Refused):
            reply = as_outcome(SESSION.open(frame, REPLY, range(1, 2))[1])
            if isinstance(reply, Message) and failure_of(reply, REQUEST) is None:
                assert reply.tensors["row"].tolist() == [1, 1, 1] and abs(reply.values["loss"]) <= 1e18


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
