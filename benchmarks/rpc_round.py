"""An RPC round against a gloo broadcast and gather of the same tensors, with and without encryption.

The same processes do all three in turns, so that the machine's mood affects them alike. Workers compute nothing.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import tempfile
import threading
import time

from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.system.processes import die_with, exit_now

os.environ.update(ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

from benchmarks.table import Table
from quorumsgd.config.cluster import Address, Peer
from quorumsgd.messages import Message
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import Caller
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.keys import new_keyrings
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import accept_forever
from quorumsgd.transport.tensorpipe.transport import RpcTransport

SIZES = {19_090: 40, 1_000_000: 6, 11_000_000: 2}  # d, and rounds in one turn
TURNS = 5
SERVER = Peer("server", 0)


class Echo:
    def __init__(self) -> None:
        self.rows = {d: torch.ones(d) for d in SIZES}

    def handle(self, server: int, request: Message) -> Message:
        return Message(request.op, request.step, {"row": self.rows[len(request.tensors["parameters"])]}, {"loss": 1.0})

    def presence(self, server: int, present: bool) -> None:
        pass


def worker(me: Peer, keys: dict[str, bytes] | None, listener: socket.socket, store: str, n: int, parent: int) -> None:
    die_with(parent)
    echo = Echo()
    callee = Callee(
        Agent(f"worker{me.rank}", "lo", 2), Credentials(me, {}, keys), [SERVER], ServerTracker(me, echo), 60
    )
    accept_forever(listener, callee.attend)
    dist.init_process_group("gloo", f"file://{store}", rank=me.rank + 1, world_size=n + 1)
    for d, rounds in SIZES.items():
        parameters = torch.empty(d)
        for _ in range(TURNS * rounds):
            dist.broadcast(parameters, 0)
            dist.gather(echo.rows[d], dst=0)
    threading.Event().wait()


def server(n: int, keyed: bool, results: "multiprocessing.SimpleQueue[dict[int, tuple[float, float]]]") -> None:
    rings, store = new_keyrings(1, n), tempfile.mktemp()
    addresses = {}
    for peer in (Peer("worker", rank) for rank in range(n)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            addresses[peer] = Address(*listener.getsockname())
            arguments = (peer, rings[peer] if keyed else None, listener, store, n, os.getpid())
            multiprocessing.get_context("fork").Process(target=worker, args=arguments).start()
    credentials = Credentials(SERVER, {}, rings[SERVER] if keyed else None)
    transport = Caller(
        RpcTransport(Agent("server", "lo", 2), credentials, list(addresses), addresses.get, 60), 60, StopRequest()
    )
    dist.init_process_group("gloo", f"file://{store}", rank=0, world_size=n + 1)
    while len(transport.connected()) < n:
        transport.wait(0.1)
    results.put({d: measure(transport, n, d, rounds) for d, rounds in SIZES.items()})
    os.unlink(store)
    exit_now(0)


def measure(transport: Caller, n: int, d: int, rounds: int) -> tuple[float, float]:
    parameters, matrix = torch.ones(d), torch.zeros(n + 1, d)

    def by_rpc() -> None:
        request = Message("grad", 1, {"parameters": parameters})
        for rank, reply in transport.ask(dict.fromkeys(range(n), request), lambda: False):
            assert isinstance(reply, Message), reply
            matrix[rank].copy_(reply.tensors["row"])

    def by_gloo() -> None:
        dist.broadcast(parameters, 0)
        dist.gather(parameters, list(matrix), dst=0)

    seconds: dict[object, list[float]] = {by_rpc: [], by_gloo: []}
    for _ in range(TURNS):
        for one_round, times in seconds.items():
            for _ in range(rounds):
                started = time.perf_counter()
                one_round()
                times.append(time.perf_counter() - started)
    return statistics.median(seconds[by_rpc]), statistics.median(seconds[by_gloo])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=15)
    n, context = parser.parse_args().workers, multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    results, measured = context.SimpleQueue(), []
    for keyed in (False, True):
        process = context.Process(target=server, args=(n, keyed, results))
        process.start()
        measured.append(results.get())
        process.join()
    table = Table(f"d, with {n} workers", "gloo, ms", "RPC / gloo", "encrypted RPC / gloo")
    for d in SIZES:
        (plain, gloo), (keyed, other_gloo) = (each[d] for each in measured)
        ratios = plain / gloo, keyed / other_gloo
        table.row(f"{d:,}", f"{gloo * 1e3:.1f}", *(table.against(ratio, 1.5) for ratio in ratios))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
