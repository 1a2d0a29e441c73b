"""Where the servers are, in a cluster that knows only its master's address.

Server r listens at the master's port plus r. A server sees another's host when that one dials it, and the master passes
on what it has seen. An address is only a hint, since whoever answers there must still show that server's certificate.
"""

import json
from ipaddress import ip_address

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.frames import Refused, parse_object

HINTS = b"servers "  # begins the master's list. No request does, since its header would be oversized


def beside_master(master: Address, rank: int) -> Address:
    """The address of a server that runs on the master's host."""
    return Address(master.host, master.port + rank)


class ServerDirectory:
    """It forgets no host, so nobody loses a server while the master is away, or has just restarted."""

    def __init__(self, master: Address, servers: int) -> None:
        self._master, self._servers = master, servers
        self._ips: dict[int, str] = {}

    def locate(self, server: Peer) -> Address | None:
        address = beside_master(self._master, server.rank)
        if server == MASTER:
            return address
        if server.rank not in self._ips:
            return None
        ip = self._ips[server.rank]
        # Only a server on the master's host dials from loopback, and others know that host by the master's name.
        return address if ip_address(ip).is_loopback else Address(ip, address.port)

    def note(self, rank: int, ip: str) -> None:
        self._ips[rank] = ip

    def hints(self) -> bytes:
        return HINTS + json.dumps(self._ips.copy()).encode()

    def take_hints(self, piece: bytes) -> None:
        listed = parse_object(piece.removeprefix(HINTS))
        for rank in range(1, self._servers):
            if str(rank) in listed:
                self.note(rank, _plain_ip(listed[str(rank)]))


def _plain_ip(value: object) -> str:
    """A name would send us to a resolver, and a zone may hold any text."""
    try:
        return str(ip_address(str(value).partition("%")[0]))
    except ValueError:
        raise Refused("its list of servers holds something other than IP addresses") from None
