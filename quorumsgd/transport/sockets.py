"""Socket work around TensorPipe and gRPC, which offer no control over their own sockets. Linux only."""

import ctypes
import errno
import ipaddress
import math
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import psutil

from quorumsgd.config.cluster import Address
from quorumsgd.errors import InputError, RunError

_SO_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x15, 0x06  # classic BPF
_IP_HEADER = -0x100000 % 2**32  # SKF_NET_OFF
_SOURCE_ADDRESS = {4: _IP_HEADER + 12, 6: _IP_HEADER + 8}
_ADMIT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def host_of(source: str) -> str:
    """Of `host:port` or `[host]:port`."""
    return source.rpartition(":")[0].strip("[]")


def resolve(address: Address) -> str:
    try:
        return socket.gethostbyname(address.host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cluster: the host {address.host} has no IPv4 address ({error}). Mend its name.") from None


def route_source(ip: str) -> str:
    """Return the address from which this host would reach another. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((ip, 9))
        except OSError as error:
            raise InputError(f"cluster: this host has no route to {ip}: {error.strerror}. Mend the address.") from None
        return str(probe.getsockname()[0])


def first_addresses() -> dict[str, str]:
    """Return each interface's first IPv4 address, which is where TensorPipe listens."""
    interfaces = psutil.net_if_addrs().items()
    return {name: e.address for name, entries in interfaces for e in reversed(entries) if e.family == socket.AF_INET}


def listen_at(ip: str, port: int) -> socket.socket:
    listener = reserve(ip, port)
    listener.listen(128)
    return listener


def reserve(ip: str, port: int) -> socket.socket:
    """Hold a port, at which this process or a child can still listen with another socket."""
    holder = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((ip, port))
        return holder
    except OSError as error:
        holder.close()
        advice = "Check that this rank belongs on this host and is not running already, or choose another port."
        if error.errno == errno.EADDRNOTAVAIL:
            advice = (
                "Check that this rank belongs on this host. If a NAT forwards that address here, "
                f"set interface to the one on which it arrives: {', '.join(first_addresses())}."
            )
        raise InputError(f"cluster: cannot listen at {Address(ip, port)}: {error.strerror}. {advice}") from None


def interface_of(ip: str) -> str:
    """Return the interface on which TensorPipe would listen at this address: it takes an interface's first one."""
    if is_loopback(ip):
        return "lo"
    for name, first in first_addresses().items():
        if first == ip:
            end = time.monotonic() + 5  # a new link takes a moment to come up, and TensorPipe skips it until then
            while not psutil.net_if_stats()[name].isup and time.monotonic() < end:
                time.sleep(0.05)
            return name
    raise InputError(
        f"cluster: {ip} is not the first IPv4 address of any interface here. List this host by one that is."
    )


def keep_alive(connection: socket.socket, deadline: float) -> None:
    """Make a connection fail about two deadlines after its other end has vanished without a word."""
    pause = min(10, math.ceil(deadline / 2))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, pause), (socket.TCP_KEEPINTVL, pause), (socket.TCP_KEEPCNT, 3)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def admit_only(listener: socket.socket, ips: Collection[str]) -> None:
    """Have the kernel drop new connections from any other address. Those already made keep their own filter."""
    _filter(listener, ips, _ADMIT, _DROP)


def admit_all_but(listener: socket.socket, ips: Collection[str]) -> None:
    _filter(listener, ips, _DROP, _ADMIT)


def _filter(listener: socket.socket, ips: Collection[str], listed: tuple[int, ...], other: tuple[int, ...]) -> None:
    program: list[tuple[int, ...]] = []
    for ip in map(ipaddress.ip_address, ips):
        words = struct.unpack(f">{len(ip.packed) // 4}I", ip.packed)
        # Each test that fails jumps past `listed`, to the next address.
        program += [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4)]
        program.append((_JUMP_IF_EQUAL, 0, 2 * len(words) + 1, ip.version))
        for place, word in enumerate(words):
            program.append((_LOAD_WORD, 0, 0, _SOURCE_ADDRESS[ip.version] + 4 * place))
            program.append((_JUMP_IF_EQUAL, 0, 2 * (len(words) - place) - 1, word))
        program.append(listed)
    program.append(other)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def find_listener(ip: str, port: int) -> tuple[int, socket.socket]:
    """Return the descriptor on which this process listens at an address, and a handle to that socket."""
    for descriptor, handle in own_sockets():
        with suppress(OSError):
            if handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and handle.getsockname() == (ip, port):
                return descriptor, socket.fromfd(handle.fileno(), socket.AF_INET, socket.SOCK_STREAM)
    raise RunError(f"cannot find TensorPipe's socket at {ip}:{port}. Check that /proc is mounted.")


def close_listener(ip: str, port: int) -> None:
    """Swap the listening socket for an inert one, since TensorPipe still owns the descriptor."""
    descriptor, handle = find_listener(ip, port)
    with handle, socket.socket(type=socket.SOCK_DGRAM) as inert:
        os.dup2(inert.fileno(), descriptor, inheritable=False)


def sever(ip: str, port: int) -> None:
    """End this process's connections to an address, so that TensorPipe frees them and whatever they had queued."""
    for _, handle in own_sockets():
        with suppress(OSError):
            if handle.getpeername() == (ip, port):
                handle.shutdown(socket.SHUT_RDWR)


def own_sockets() -> Iterator[tuple[int, socket.socket]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            handle = _handle_of(descriptor)
        except OSError:  # another thread closed it meanwhile
            continue
        with handle:
            yield descriptor, handle


def _handle_of(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
