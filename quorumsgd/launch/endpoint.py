"""What one process needs to meet the others, on either transport."""

import socket
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.config.cluster import Peer, all_peers
from quorumsgd.config.schema import Config
from quorumsgd.transport.base import Locate
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.fork_server import ForkServer


@dataclass(frozen=True)
class Endpoint:
    credentials: Credentials
    locate: Locate
    port: socket.socket | None  # its own, if it has one: listening under rpc, and only held under grpc
    fork_server: ForkServer | None = None  # of a server with gateways
    keys_folder: Path | None = None  # where a server looks for revocations


def has_port(config: Config, me: Peer) -> bool:
    if config.transport == "grpc":
        return me.role == "server"
    return me.role == "worker" or config.servers > 1


def peers_of(config: Config, me: Peer) -> list[Peer]:
    return [peer for peer in all_peers(config.servers, config.workers * (me.role == "server")) if peer != me]
