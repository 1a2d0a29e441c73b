"""Connects a process through gRPC. It has the functions of `over_rpc`, and is imported only after any fork."""

from pathlib import Path

from quorumsgd.config.cluster import Address
from quorumsgd.launch.endpoint import Endpoint
from quorumsgd.launch.limits import Limits
from quorumsgd.plan.plan import Plan
from quorumsgd.transport.base import Transport
from quorumsgd.transport.grpc.dialler import Dialler
from quorumsgd.transport.grpc.hub import Hub
from quorumsgd.transport.pieces import Limit
from quorumsgd.transport.revocations import Revocations
from quorumsgd.transport.server_tracker import ServerTracker


def diallers(endpoint: Endpoint) -> list[Dialler]:
    return [
        Dialler(endpoint.credentials, server, endpoint.locate(server), endpoint.deadline, endpoint.directory)
        for server in endpoint.servers
    ]


def connect_worker(plan: Plan, endpoint: Endpoint, tracker: ServerTracker) -> None:
    for dialler in diallers(endpoint):
        dialler.keep_answering(tracker, Limits(plan).of_a_request)


def hub_for_survey(endpoint: Endpoint) -> Hub:
    """No stream stays open at it, so it takes no replies."""
    assert endpoint.port is not None
    address, revocations = Address(*endpoint.port.getsockname()[:2]), Revocations(endpoint.keys_folder)
    limits = {role: lambda request: Limit(0) for role in endpoint.by_role}
    return Hub(endpoint.credentials, address, endpoint.peers, limits, revocations, endpoint.deadline)


def connect_server(plan: Plan, endpoint: Endpoint, folder: Path, tracker: ServerTracker | None) -> dict[str, Transport]:
    assert endpoint.port is not None
    peers, address = endpoint.peers, Address(*endpoint.port.getsockname()[:2])
    limits = {role: Limits(plan).by_role[role] for role in endpoint.by_role}
    revocations = Revocations(endpoint.keys_folder, folder if endpoint.keys_folder else None)
    hub = Hub(endpoint.credentials, address, peers, limits, revocations, endpoint.deadline, endpoint.directory)
    if tracker is not None:
        connect_worker(plan, endpoint, tracker)  # it answers the other servers as a worker does
    return dict(hub.transports)
