"""Connects a process through TensorPipe, with or without gateways."""

from functools import partial
from pathlib import Path

from quorumsgd.errors import InputError
from quorumsgd.launch.endpoint import Endpoint
from quorumsgd.launch.limits import Limits
from quorumsgd.plan.plan import Plan
from quorumsgd.transport import sockets
from quorumsgd.transport.base import Transport
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.answering import AnsweringGateway, GatewayAcceptor
from quorumsgd.transport.gateways.calling import CallingGateway, GatewayTransport
from quorumsgd.transport.gateways.fork_server import ForkServer
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import MOST_IDS, Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import accept_forever
from quorumsgd.transport.tensorpipe.transport import RpcTransport


def new_fork_server(credentials: Credentials, deadline: float) -> ForkServer:
    """This process must not have started a thread or CUDA."""
    kinds = {"calling": CallingGateway, "answering": AnsweringGateway}
    return ForkServer({kind: partial(gateway, credentials, deadline) for kind, gateway in kinds.items()})


def connect_worker(plan: Plan, endpoint: Endpoint, tracker: ServerTracker) -> None:
    _answer(endpoint, _agent(endpoint), tracker)


def connect_server(plan: Plan, endpoint: Endpoint, folder: Path, tracker: ServerTracker | None) -> dict[str, Transport]:
    """Return a transport for each role among its peers. Only a replica or a shard has a `tracker`."""
    if endpoint.fork_server is not None:
        return _through_gateways(Limits(plan), endpoint, tracker)
    agent = _agent(endpoint)
    if tracker is None:
        sockets.close_listener(agent.ip, agent.port)
    else:
        _answer(endpoint, agent, tracker)
    transports: dict[str, Transport] = {}
    for role, peers in endpoint.by_role.items():
        ids = MOST_IDS * len(peers) // len(endpoint.peers)
        transports[role] = RpcTransport(agent, endpoint.credentials, peers, endpoint.locate, endpoint.deadline, ids)
    return transports


def _through_gateways(limits: Limits, endpoint: Endpoint, tracker: ServerTracker | None) -> dict[str, Transport]:
    fork_server = endpoint.fork_server
    assert fork_server is not None
    if tracker is not None and endpoint.port is not None:
        order = {
            "interface": sockets.interface_of(endpoint.port.getsockname()[0]),
            "largest": limits.largest_reply_of("server"),
            "request": limits.of_a_servers_request,
        }
        GatewayAcceptor(fork_server, endpoint.port, endpoint.servers, tracker, order)
    return {
        role: GatewayTransport(fork_server, some, endpoint.locate, limits.by_role[role], limits.largest_reply_of(role))
        for role, some in endpoint.by_role.items()
    }


def _answer(endpoint: Endpoint, agent: Agent, tracker: ServerTracker) -> None:
    assert endpoint.port is not None
    callee = Callee(agent, endpoint.credentials, endpoint.servers, tracker, endpoint.deadline)
    accept_forever(endpoint.port, callee.attend)


def _agent(endpoint: Endpoint) -> Agent:
    me = endpoint.credentials.me
    ip = "127.0.0.1" if endpoint.port is None else endpoint.port.getsockname()[0]
    servers = len(endpoint.servers) + (me.role == "server")
    interface = sockets.interface_of(ip)
    # Each server's call may wait for the others', and a restarted server's old call may still be waiting too.
    agent = Agent(f"{me.role}{me.rank}", interface, threads=2 * servers)
    if agent.ip != ip and not sockets.is_loopback(ip):  # torch falls back to loopback without a word
        raise InputError(f"cluster: RPC cannot listen at {ip}, since the interface {interface} is down. Bring it up.")
    return agent
