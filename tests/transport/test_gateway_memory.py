"""A gateway's memory is capped by the size of a reply, and must still hold the encrypted copy of any request."""

import socket
from functools import partial

import torch

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.messages import Message
from quorumsgd.system.processes import exit_now
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import Caller
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.calling import CallingGateway, GatewayTransport
from quorumsgd.transport.gateways.fork_server import HEADROOM_BYTES, ForkServer
from quorumsgd.transport.keys import new_keyrings
from quorumsgd.transport.pieces import NO_TENSORS
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import accept_forever
from tests.commands import CONTEXT, until

SERVER, WORKER, DEADLINE = Peer("server", 0), Peer("worker", 0), 60
REQUEST_BYTES = HEADROOM_BYTES + (1 << 24)


class Counter:
    def handle(self, server, request):
        return Message(request.op, request.step, values={"ones": int(request.tensors["ones"].count_nonzero())})

    def presence(self, server, present):
        pass


def ask_through_a_gateway(results):
    """This process is both the server and the worker."""
    rings = new_keyrings(1, 1)
    fork_server = ForkServer({"calling": partial(CallingGateway, Credentials(SERVER, {}, rings[SERVER]), DEADLINE)})
    listener = socket.create_server(("127.0.0.1", 0))
    credentials, tracker = Credentials(WORKER, {}, rings[WORKER]), ServerTracker(WORKER, Counter())
    accept_forever(listener, Callee(Agent("worker", "lo", 2), credentials, [SERVER], tracker, DEADLINE).attend)
    addresses = {WORKER: Address(*listener.getsockname())}
    caller = Caller(
        GatewayTransport(fork_server, [WORKER], addresses.get, lambda _: NO_TENSORS, 0), DEADLINE, StopRequest()
    )
    until(caller.connected)
    request = Message("count", 1, {"ones": torch.ones(REQUEST_BYTES, dtype=torch.uint8)})
    results.send(dict(caller.ask({0: request}, lambda: False))[0])
    exit_now(0)


def test_a_request_beyond_the_cap_for_replies_goes_through():
    reader, writer = CONTEXT.Pipe(duplex=False)
    with writer:
        CONTEXT.Process(target=ask_through_a_gateway, args=(writer,), daemon=True).start()
    assert reader.recv() == Message("count", 1, values={"ones": REQUEST_BYTES})
