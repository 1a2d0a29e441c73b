"""Workers that abuse the wire. Each function runs first in worker 0's process, and talks only to its own job."""

import itertools
import re
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from quorumsgd.config.cluster import Address
from quorumsgd.messages import Message
from quorumsgd.worker.worker import Worker
from tests.commands import metrics, reach, summary, until
from tests.runs.jobs import ENDLESS, start_server, start_workers

OWN_IP = "127.0.0.2"  # so that the honest workers are at another


def in_background(task, *arguments):
    threading.Thread(target=task, args=arguments, daemon=True).start()


def relay(source, sink, quick_bytes):
    with suppress(OSError):
        while chunk := source.recv(4096 if quick_bytes > 0 else 1):
            sink.sendall(chunk)
            quick_bytes -= len(chunk)
            time.sleep(0 if quick_bytes > 0 else 0.05)
    for each in (source, sink):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def listener_for(attend):
    listener = socket.create_server(("127.0.0.1", 0))
    in_background(lambda: [attend(listener.accept()[0]) for _ in itertools.count()])
    return listener.getsockname()[1]


def proxy(port, quick_onward=1e18, quick_back=1e18):
    def attend(caller):
        try:
            onward = socket.create_connection(("127.0.0.1", port), 2, (OWN_IP, 0))
        except OSError:
            return caller.close()
        onward.settimeout(None)
        in_background(relay, caller, onward, quick_onward)
        in_background(relay, onward, caller, quick_back)

    return listener_for(attend)


def with_rpc_port(replace):
    from quorumsgd.transport.tensorpipe.agent import Agent

    start = Agent.__init__

    def started(agent, *arguments, **options):
        start(agent, *arguments, **options)
        agent.port = replace(agent.port)

    Agent.__init__ = started


def with_dialler(change):
    from quorumsgd.transport.grpc.dialler import Dialler

    keep_answering = Dialler.keep_answering
    Dialler.keep_answering = lambda dialler, *arguments: (change(dialler), keep_answering(dialler, *arguments))


def through_proxy(dialler, **speeds):
    dialler.address = Address("127.0.0.1", proxy(dialler.address.port, **speeds))


def with_pieces(pieces):
    from quorumsgd.transport.grpc import dialler

    cut = dialler.cut
    dialler.cut = lambda reply, *limits: iter(pieces(cut, reply)) if reply.op == "grad" else cut(reply, *limits)


def replying(transport, tensors):
    handle = Worker.handle
    Worker.handle = lambda worker, server, request: (
        Message("grad", request.step, tensors) if request.op == "grad" else handle(worker, server, request)
    )
    if transport == "grpc":
        with_pieces(lambda cut, reply: cut(reply))  # past the limit that it was told


def honest(transport, port, scale):
    pass


def garbage(transport, port, scale):
    junk = b"HTTP/1.1 400 Bad Request\r\n\r\n" * 20
    if transport == "grpc":
        with_pieces(lambda cut, reply: [junk])
    else:
        held = []
        with_rpc_port(lambda _: listener_for(lambda caller: (caller.sendall(junk), held.append(caller))))


def a_gigabyte(transport, port, scale):
    replying(transport, {"row": torch.empty(int(2**28 * scale))})


def a_gigabyte_in_one_piece(transport, port, scale):
    with_pieces(lambda cut, reply: [bytes(int(2**30 * scale))])


def a_million_tensors(transport, port, scale):
    replying(transport, {f"t{index}": torch.empty(1) for index in range(int(10**6 * scale**2))})


def a_trickle(transport, port, scale):
    if transport == "grpc":
        with_dialler(partial(through_proxy, quick_onward=8000))
    else:
        with_rpc_port(partial(proxy, quick_back=8000))


def a_flood_of_connections(transport, port, scale):
    def flood():
        held = []
        until(lambda: Path("out/metrics.jsonl").exists() and metrics(Path("out")))
        while True:
            with suppress(OSError):
                held = [*held[-500:], socket.create_connection(("127.0.0.1", port), 0.2, (OWN_IP, 0))]
            time.sleep(0.001)

    if transport == "grpc":
        with_dialler(through_proxy)
    else:
        from quorumsgd.launch import cluster

        cluster.own_ip = lambda *_: OWN_IP
    in_background(flood)


def a_flood_of_streams(transport, port, scale):
    from quorumsgd.transport.server_tracker import ServerTracker

    def flood(dialler):
        while True:
            with dialler._dialled({}, ServerTracker(dialler.credentials.me)) as (call, _):
                next(call, None)

    with_dialler(lambda dialler: [in_background(flood, dialler) for _ in range(8)])


# What the server says of each, under rpc with gateways and under grpc.
NAMED = {
    (garbage, "rpc"): "its gateway has died",
    (garbage, "grpc"): "does not speak this protocol",
    (a_gigabyte, "rpc"): "its gateway has died|connection closed",
    (a_gigabyte, "grpc"): "oversized",
    (a_gigabyte_in_one_piece, "grpc"): "was lost",
    (a_million_tensors, "rpc"): "oversized|its gateway has died|connection closed",
    (a_million_tensors, "grpc"): "oversized|was lost",
    (a_trickle, "rpc"): "is late",
    (a_trickle, "grpc"): "is late",
    (a_flood_of_connections, "rpc"): "floods the server",
    (a_flood_of_connections, "grpc"): "floods the server",
    (a_flood_of_streams, "grpc"): "floods the server",
}


def play(commands, rogue, transport, scale=1.0, seconds=0.0, deadline=2):
    """Run a job until the server has named the rogue, and then resume it to its end. Return its peak memory."""
    out, (master,) = commands.folder / "out", commands.addresses(1)
    job = {"workers": 4, "f": 1, "steps": ENDLESS, "deadline": deadline, "patience": 120, "transport": transport}
    job["grace"] = 1000  # a huge reply is slow to build, and is named only if it has the whole deadline to arrive
    commands.config(**job, keys="keys", cluster={"master": master}, eval_every=0, checkpoint_every=0)
    commands.start("keys", "job.yaml").succeeds()
    server = start_server(commands)
    start_workers(commands, [0], prelude=partial(rogue, transport, int(master.partition(":")[2]), scale))
    start_workers(commands, [1, 2, 3])
    if rogue is not honest:
        until(lambda: re.search(f"worker 0 .*({NAMED[rogue, transport]})", server.output) or not server.running, 200)
    reach(out, len(metrics(out)) + 20)
    time.sleep(seconds)
    assert server.running, server.output
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
    server.signal(15)
    assert server.wait() == 130
    start_server(commands, "--resume", "--set", f"steps={len(metrics(out)) + 5}").succeeds()
    assert summary(out)["status"] == "finished" and summary(out)["workers"][3]["replies"] > 20
    return peak
