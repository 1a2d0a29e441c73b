"""Connects a process through gRPC. It has the functions of `over_rpc`, and is imported only after any fork."""

from quorumsgd.config.cluster import Address
from quorumsgd.config.schema import Config
from quorumsgd.launch.endpoint import Endpoint, peers_of
from quorumsgd.launch.limits import Limits
from quorumsgd.plan.prepare import Plan
from quorumsgd.record.resume import Start
from quorumsgd.transport.base import Transport
from quorumsgd.transport.grpc.dialler import Dialler
from quorumsgd.transport.grpc.hub import Hub
from quorumsgd.transport.pieces import ReplyLimit
from quorumsgd.transport.revocations import Revocations
from quorumsgd.transport.server_tracker import ServerTracker


def diallers(config: Config, endpoint: Endpoint) -> list[Dialler]:
    servers = [peer for peer in peers_of(config, endpoint.credentials.me) if peer.role == "server"]
    return [
        Dialler(endpoint.credentials, server, at, config.deadline)
        for server in servers
        if (at := endpoint.locate(server))
    ]


def connect_worker(plan: Plan, endpoint: Endpoint, tracker: ServerTracker) -> None:
    for dialler in diallers(plan.config, endpoint):
        dialler.keep_answering(tracker, Limits(plan).of_a_request)


def connect_server(plan: Plan, endpoint: Endpoint, start: Start, tracker: ServerTracker | None) -> dict[str, Transport]:
    assert endpoint.port is not None
    config, peers = plan.config, peers_of(plan.config, endpoint.credentials.me)
    limits: dict[str, ReplyLimit] = {peer.role: Limits(plan).by_role[peer.role] for peer in (peers[0], peers[-1])}
    revocations = Revocations(endpoint.keys_folder, start.folder if endpoint.keys_folder else None)
    hub = Hub(
        endpoint.credentials, Address(*endpoint.port.getsockname()[:2]), peers, limits, revocations, config.deadline
    )
    if tracker is not None:
        connect_worker(plan, endpoint, tracker)  # it answers the other servers as a worker does
    return dict(hub.transports)
