"""Both ends of the compressing link, without a transport between them."""

import torch

from quorumsgd.link.ef21 import OUT_OF_STEP, Ef21Link, Ef21Service
from quorumsgd.messages import ROW, Failure, Message
from quorumsgd.registry import CODECS
from quorumsgd.task import Form, Spec, Task
from quorumsgd.transport.base import as_outcome

SPEC, CPU = Spec(1, 0, {"grad": Form({ROW: 64})}, torch.float32), torch.device("cpu")


class Doubling:
    def handle(self, server, request):
        return Message(request.op, request.step, {ROW: 2 * request.tensors["parameters"]})


def test_a_worker_that_connects_as_the_requests_go_out_is_out_of_step_and_no_liar():
    codec, connections = CODECS.find("int8", "").factory(), {}
    link = Ef21Link(SPEC, codec, CPU, lambda: connections, lambda op, rank: torch.empty(64))
    worker = Ef21Service(Doubling(), SPEC, codec, CPU)

    def exchange():
        requests, tasks = link.send({0: Task("grad", 1, 0, {"parameters": torch.ones(64)})})
        return dict(link.receive(tasks, [(0, as_outcome(worker.handle(0, requests[0])))]))[0]

    assert exchange() == Failure("rejected", OUT_OF_STEP, proven=False)
    connections[0] = 1
    torch.testing.assert_close(exchange().tensors[ROW], torch.full((64,), 2.0), atol=1 / 127, rtol=0)  # half a level
