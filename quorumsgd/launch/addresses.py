"""The address at which a cluster's process listens on its own host."""

import ipaddress
import socket
from contextlib import suppress

from quorumsgd.config.cluster import Address, Cluster, Peer
from quorumsgd.errors import InputError, shown, suggest
from quorumsgd.transport import sockets


def listed_address(cluster: Cluster, peer: Peer) -> Address:
    return (cluster.servers if peer.role == "server" else cluster.workers)[peer.rank]


def own_ip(cluster: Cluster, me: Peer, interface: str | None) -> str:
    """Take the interface if one is named, else the listed address, else the one on the route to the peers."""
    if cluster.master is not None and me != Peer("server", 0):
        return _interface_ip(interface) if interface else sockets.route_source(sockets.resolve(cluster.master))
    own = cluster.master or listed_address(cluster, me)
    listed = sockets.resolve(own)
    if interface:
        chosen = _interface_ip(interface)
        if chosen != listed and listed in sockets.first_addresses().values() and not means_this_host(own):
            raise InputError(
                f"interface {interface} has {chosen}, but {me} is listed at {own}. Remove or mend interface."
            )
        return chosen
    if means_this_host(own):
        for other in (*cluster.servers, *cluster.workers):
            with suppress(InputError):
                if not sockets.is_loopback(ip := sockets.resolve(other)):
                    return sockets.route_source(ip)
    return listed


def public_ip(own: Address, interface: str | None) -> str:
    """Under grpc a server listens at all its addresses, since the listed one may be a NAT's. Loopback stays so."""
    if interface:
        return _interface_ip(interface)
    host = "127.0.0.1" if own.host == "localhost" else own.host
    with suppress(ValueError):
        if sockets.is_loopback(host):
            return host
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def means_this_host(address: Address) -> bool:
    """Whether a host's name leads to loopback here, as on Debian, though others know it by another address."""
    with suppress(ValueError):
        ipaddress.ip_address(address.host)
        return False
    return address.host != "localhost" and sockets.is_loopback(sockets.resolve(address))


def _interface_ip(interface: str) -> str:
    known = sockets.first_addresses()
    if interface not in known:
        raise InputError(
            f"interface: this host has no {shown(interface)} with an IPv4 address. {suggest(interface, known)}"
        )
    return known[interface]
