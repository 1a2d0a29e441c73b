"""Connects a process through TensorPipe, with or without gateways."""

from functools import partial

from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.launch.limits import Limits
from quorumsgd.launch.post import Post, peers_of
from quorumsgd.plan.prepare import Plan
from quorumsgd.record.resume import Start
from quorumsgd.transport import sockets
from quorumsgd.transport.attendance import Attendance
from quorumsgd.transport.base import Transport
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.answering import AnsweringGateway, Switchboard
from quorumsgd.transport.gateways.calling import CallingGateway, GatewayTransport
from quorumsgd.transport.gateways.nursery import Nursery
from quorumsgd.transport.tensorpipe.agent import MOST_IDS, Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import accept_forever
from quorumsgd.transport.tensorpipe.transport import RpcTransport


def new_nursery(config: Config, credentials: Credentials) -> Nursery:
    """This process must not have started a thread or CUDA."""
    kinds = {"calling": CallingGateway, "answering": AnsweringGateway}
    return Nursery({kind: partial(gateway, credentials, config.deadline) for kind, gateway in kinds.items()})


def connect_worker(plan: Plan, post: Post, attendance: Attendance) -> None:
    _answer(plan.config, post, _agent(plan.config, post), attendance)


def connect_server(plan: Plan, post: Post, start: Start, attendance: Attendance | None) -> dict[str, Transport]:
    """Return a transport for each role among its peers. Only one of several servers has an `attendance`."""
    config, peers = plan.config, peers_of(plan.config, post.credentials.me)
    by_role: dict[str, list[Peer]] = {}
    for peer in peers:
        by_role.setdefault(peer.role, []).append(peer)
    if post.nursery is not None:
        return _through_gateways(plan, post, post.nursery, by_role, attendance)
    agent = _agent(config, post)
    if attendance is None:
        sockets.close_listener(agent.ip, agent.port)
    else:
        _answer(config, post, agent, attendance)
    return {
        role: RpcTransport(
            agent, post.credentials, some, post.locate, config.deadline, MOST_IDS * len(some) // len(peers)
        )
        for role, some in by_role.items()
    }


def _through_gateways(
    plan: Plan, post: Post, nursery: Nursery, by_role: dict[str, list[Peer]], attendance: Attendance | None
) -> dict[str, Transport]:
    limits = Limits(plan)
    if attendance is not None and post.port is not None:
        order = {
            "interface": sockets.interface_of(post.port.getsockname()[0]),
            "largest": limits.largest_reply_of("server"),
        }
        Switchboard(nursery, post.port, by_role["server"], attendance, order)
    return {
        role: GatewayTransport(nursery, some, post.locate, limits.by_role[role], limits.largest_reply_of(role))
        for role, some in by_role.items()
    }


def _answer(config: Config, post: Post, agent: Agent, attendance: Attendance) -> None:
    assert post.port is not None
    servers = [peer for peer in peers_of(config, post.credentials.me) if peer.role == "server"]
    accept_forever(post.port, Callee(agent, post.credentials, servers, attendance, config.deadline).attend)


def _agent(config: Config, post: Post) -> Agent:
    ip, me = "127.0.0.1" if post.port is None else post.port.getsockname()[0], post.credentials.me
    interface = sockets.interface_of(ip)
    # Each server's call may wait for the others', and a restarted server's old call may still be waiting too.
    agent = Agent(f"{me.role}{me.rank}", interface, threads=2 * config.servers)
    if agent.ip != ip and not sockets.is_loopback(ip):  # torch falls back to loopback without a word
        raise InputError(f"cluster: RPC cannot listen at {ip}, since the interface {interface} is down. Bring it up.")
    return agent
