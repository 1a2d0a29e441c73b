"""What one process needs to meet the others, on either transport."""

import socket
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from quorumsgd.config.cluster import Peer, Role, all_peers
from quorumsgd.config.schema import Config
from quorumsgd.transport.base import Locate
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.gateways.fork_server import ForkServer
from quorumsgd.transport.grpc.directory import ServerDirectory


@dataclass(frozen=True)
class Endpoint:
    credentials: Credentials
    peers: list[Peer]
    deadline: float
    locate: Locate
    port: socket.socket | None  # its own, if it has one: listening under rpc, and only held under grpc
    fork_server: ForkServer | None = None  # of a server with gateways
    keys_folder: Path | None = None  # where a server looks for revocations
    directory: ServerDirectory | None = None  # under grpc, with a master and further servers

    @property
    def by_role(self) -> dict[str, list[Peer]]:
        """`peers_of` lists those of one role together."""
        return {role: list(peers) for role, peers in groupby(self.peers, lambda peer: peer.role)}

    @property
    def servers(self) -> list[Peer]:
        """Those among its peers."""
        return self.by_role.get("server", [])


def has_port(role: Role, config: Config) -> bool:
    if config.transport == "grpc":
        return role == "server"
    return role == "worker" or config.server_processes > 1


def peers_of(me: Peer, config: Config) -> list[Peer]:
    """Workers never talk to each other, and of the shards each talks only to the first."""
    peers = [peer for peer in all_peers(config.server_processes, config.workers) if peer != me]
    if me.role == "worker":
        return [peer for peer in peers if peer.role == "server"]
    return [peer for peer in peers if not is_further_shard(me, config) or not is_further_shard(peer, config)]


def is_further_shard(peer: Peer, config: Config) -> bool:
    return peer.role == "server" and peer.rank > 0 and config.shards > 1
