"""One server or worker as a process that talks RPC. Local runs and clusters both start these."""

import socket
import time
from collections.abc import Callable

import torch

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import InputError, RunError
from quorumsgd.metrics import Progress
from quorumsgd.runtime.folder import Start
from quorumsgd.runtime.plan import Plan
from quorumsgd.runtime.roles import Wiring, build_worker, new_shelf, run_server
from quorumsgd.transport import sockets
from quorumsgd.transport.agent import MOST_IDS, Agent
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.callee import Callee
from quorumsgd.transport.caller import RpcTransport
from quorumsgd.transport.door import Credentials


def peers_of(plan: Plan, me: Peer) -> list[Peer]:
    servers = [Peer("server", rank) for rank in range(plan.config.servers)]
    workers = [Peer("worker", rank) for rank in range(plan.config.workers) if me.role == "server"]
    return [peer for peer in servers + workers if peer != me]


def serve_as_worker(plan: Plan, credentials: Credentials, listener: socket.socket) -> None:
    """Answer until the servers end the run, or until none has been there for `patience` seconds."""
    config, me = plan.config, credentials.me
    torch.set_num_threads(config.threads)
    worker = build_worker(plan, me.rank)
    callee = Callee(_agent(plan, me, listener), credentials, listener, peers_of(plan, me), worker, config.deadline)
    while True:
        callee.changed.clear()
        alone = callee.seconds_alone()
        if len(callee.finished) > config.f_servers:
            _linger(callee, config.deadline)
            return
        if len(callee.other_jobs) > config.f_servers:
            difference = next(iter(callee.other_jobs.values()))
            raise InputError(f"{me} was refused: {difference}.\nStart it with the server's config.")
        if alone is not None and alone > config.patience:
            refusal = f" It refused {callee.last_refusal}." if callee.last_refusal else ""
            raise RunError(
                f"{me} gives up: no server has been connected for {config.patience:g} seconds.{refusal}\n"
                "Start the server and then this worker again, or raise patience."
            )
        callee.changed.wait(None if alone is None else config.patience - alone + 0.01)


def serve_as_server(
    plan: Plan,
    credentials: Credentials,
    locate: Callable[[Peer], Address | None],
    listener: socket.socket | None,  # only one of several servers listens
    start: Start,
    stop: StopRequest,
    progress: Progress,
) -> None:
    config, me = plan.config, credentials.me
    torch.set_num_threads(config.threads)
    agent, peers = _agent(plan, me, listener), peers_of(plan, me)

    def dial(role: str, deadline: float) -> RpcTransport:
        dialled = [peer for peer in peers if peer.role == role]
        return RpcTransport(agent, credentials, dialled, locate, deadline, stop, MOST_IDS * len(dialled) // len(peers))

    if listener is None:
        sockets.close_listener(agent.ip, agent.port)
        run_server(plan, me.rank, start, Wiring(dial("worker", config.deadline), stop), progress)
        return
    shelf = new_shelf(plan)
    callee = Callee(agent, credentials, listener, [p for p in peers if p.role == "server"], shelf, config.deadline)
    wiring = Wiring(dial("worker", config.deadline), stop, dial("server", config.deadline / 2), shelf)
    run_server(plan, me.rank, start, wiring, progress)
    _linger(callee, config.deadline)


def _agent(plan: Plan, me: Peer, listener: socket.socket | None) -> Agent:
    ip = "127.0.0.1" if listener is None else listener.getsockname()[0]
    interface = sockets.interface_of(ip)
    # Each server's call may wait for the others', and a restarted server's old call may still be waiting too.
    agent = Agent(f"{me.role}{me.rank}", interface, threads=2 * plan.config.servers)
    if agent.ip != ip and not sockets.is_loopback(ip):  # torch falls back to loopback without a word
        raise InputError(f"cluster: RPC cannot listen at {ip}, since the interface {interface} is down. Bring it up.")
    return agent


def _linger(callee: Callee, seconds: float) -> None:
    """Stay for the servers that are still on their last step."""
    end = time.monotonic() + seconds
    while callee.seconds_alone() is None and time.monotonic() < end:
        time.sleep(0.02)
