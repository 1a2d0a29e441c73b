"""The CPU time of a round through gateways and through gRPC, against TensorPipe alone. All are encrypted.

Each transport has a server and its workers, which compute nothing. They take turns, and all their processes count.
"""

import argparse
import multiprocessing
import os
import statistics
import threading
import time
from functools import partial
from multiprocessing.connection import Connection

from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.system.processes import die_with

os.environ.update(ENVIRONMENT)

import psutil
import torch

from benchmarks.table import Table
from quorumsgd.config.cluster import Address, Peer, all_peers
from quorumsgd.messages import Message
from quorumsgd.transport import sockets
from quorumsgd.transport.base import StopRequest, Transport
from quorumsgd.transport.caller import Caller
from quorumsgd.transport.certificates import Certificate
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.calling import CallingGateway, GatewayTransport
from quorumsgd.transport.gateways.fork_server import ForkServer
from quorumsgd.transport.grpc.dialler import Dialler
from quorumsgd.transport.grpc.hub import Hub
from quorumsgd.transport.keys import new_keyrings
from quorumsgd.transport.pieces import Limit
from quorumsgd.transport.revocations import Revocations
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import accept_forever
from quorumsgd.transport.tensorpipe.transport import RpcTransport

SIZES = {19_090: (100, None, 1.0), 11_000_000: (1, 1.5, 2.0)}  # d: rounds in a turn, and the most for each contender
HUGE, TURNS, DEADLINE = 625_000_000, 7, 600
SERVER, FORKS = Peer("server", 0), multiprocessing.get_context("fork")


class Echo:
    def handle(self, server: int, request: Message) -> Message:
        return Message(request.op, request.step, {"row": request.tensors["parameters"]}, {"loss": 1.0})

    def presence(self, server: int, present: bool) -> None:
        pass


def fork(task, *arguments) -> multiprocessing.Process:
    def main(parent: int) -> None:
        die_with(parent)
        task(*arguments)
        threading.Event().wait()

    (process := FORKS.Process(target=main, args=(os.getpid(),))).start()
    return process


def over_tensorpipe(n: int, limit: Limit, isolate: bool) -> Transport:
    def work(me: Peer, listener) -> None:
        callee = Callee(
            Agent("worker", "lo", 2), Credentials(me, {}, rings[me]), [SERVER], ServerTracker(me, Echo()), DEADLINE
        )
        accept_forever(listener, callee.attend)

    rings, addresses = new_keyrings(1, n), {}
    for peer in all_peers(0, n):
        with sockets.listen_at("127.0.0.1", 0) as listener:
            addresses[peer] = Address(*listener.getsockname())
            fork(work, peer, listener)
    credentials = Credentials(SERVER, {}, rings[SERVER])
    if not isolate:
        return RpcTransport(Agent("server", "lo", 2), credentials, list(addresses), addresses.get, DEADLINE)
    fork_server = ForkServer({"calling": partial(CallingGateway, credentials, DEADLINE)})
    return GatewayTransport(fork_server, list(addresses), addresses.get, lambda _: limit, limit.nbytes)


def over_grpc(n: int, limit: Limit) -> Transport:
    authority, workers = Certificate.new_authority(), all_peers(0, n)
    credentials = {peer: Credentials(peer, {}, certificate=authority.issue(peer)) for peer in (SERVER, *workers)}
    with sockets.reserve("127.0.0.1", 0) as port:
        address = Address(*port.getsockname())
        for peer in workers:
            fork(
                Dialler(credentials[peer], SERVER, address, DEADLINE).keep_answering, ServerTracker(peer, Echo()), limit
            )
        hub = Hub(credentials[SERVER], address, workers, {"worker": lambda _: limit}, Revocations(), DEADLINE)
    return hub.transports["worker"]


TRANSPORTS = {
    "rpc": partial(over_tensorpipe, isolate=False),
    "isolate": partial(over_tensorpipe, isolate=True),
    "grpc": over_grpc,
}


def serve(name: str, n: int, largest: int, orders: Connection) -> None:
    caller = Caller(TRANSPORTS[name](n, Limit(4 * largest, 1)), DEADLINE, StopRequest())
    while len(caller.connected()) < n:
        caller.wait(0.1)
    while True:
        d, rounds = orders.recv()
        parameters, row = torch.arange(d, dtype=torch.int32).view(torch.float32), torch.zeros(d * (n > 1))
        cpu, wall = cpu_seconds(), time.perf_counter()
        for step in range(rounds):
            for _, reply in caller.ask(
                dict.fromkeys(range(n), Message("grad", step, {"parameters": parameters})), bool
            ):
                assert isinstance(reply, Message), reply
                if n > 1:
                    row.copy_(reply.tensors["row"])
        wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
        assert reply.tensors["row"].view(torch.int32).equal(parameters.view(torch.int32))
        orders.send((cpu / rounds, wall / rounds))


def cpu_seconds() -> float:
    """Of this process and all below it, by the kernel's clock for each process, which is finer than /proc's."""
    family = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in family)


def measure(names: list[str], n: int, turns: int, rounds_by_size: dict[int, int]) -> dict[tuple[str, int], list[float]]:
    """Return the median CPU and wall seconds of a round."""
    lines, servers, measured = {}, [], {}
    for name in names:
        lines[name], theirs = FORKS.Pipe()
        with theirs:
            servers.append(fork(serve, name, n, max(rounds_by_size), theirs))
    try:
        for d, rounds in rounds_by_size.items():
            for _ in range(turns):
                for name, line in lines.items():
                    line.send((d, rounds))
                    measured.setdefault((name, d), []).append(line.recv())
    finally:
        for server in servers:
            server.kill()
    return {key: [statistics.median(each) for each in zip(*times, strict=True)] for key, times in measured.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--huge", action="store_true", help="send 2.5 GB to one worker and back; it takes 12 GB")
    torch.set_num_threads(1)
    if parser.parse_args().huge:
        table = Table("transport", "seconds for 2.5 GB there and back")
        for name in TRANSPORTS:
            table.row(name, f"{measure([name], 1, 1, {HUGE: 1})[name, HUGE][1]:.1f}")
        return table.missed
    measured = measure(list(TRANSPORTS), 15, TURNS, {d: rounds for d, (rounds, *_) in SIZES.items()})
    table = Table("d, with 15 workers", "rpc, ms of CPU", "isolate / rpc", "grpc / rpc")
    for d, (_, *targets) in SIZES.items():
        plain, *others = (measured[name, d][0] for name in TRANSPORTS)
        table.row(f"{d:,}", f"{1e3 * plain:.1f}", *map(table.against, (other / plain for other in others), targets))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
