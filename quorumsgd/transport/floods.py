"""Keeps one address from filling a server's port with connections that never say whose they are."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.transport import sockets
from quorumsgd.transport.base import WarnOnce

SPARE_CONNECTIONS = 128  # that the port takes beyond one for each peer
FLOOD = 64  # nameless connections from one address, beyond one for each peer that has none
SECONDS_SHUT_OUT = 20
WATCH_SECONDS = 0.5
FLOODING = "it floods the server with connections"
MOST_SHUT_OUT = 200  # addresses; the kernel limits a filter's length


class FloodGuard:
    def __init__(self, port: int, peers: int) -> None:
        self._port, self._peers = port, peers
        self._shut_out: dict[str, float] = {}  # until when
        self._filtered: set[str] = set()
        self._warn_once = WarnOnce()

    def watch(self, sources: Callable[[], Mapping[str, Peer]], blame: Callable[[str, Peer], None]) -> None:
        """In the background. `sources` gives the host:port of each peer's latest connection."""

        def keep_watching() -> None:
            while True:
                time.sleep(WATCH_SECONDS)
                with suppress(OSError):  # such as too many open files, which the next look may not meet
                    self._shut_out_floods(sources(), blame)

        threading.Thread(target=keep_watching, daemon=True).start()

    def _shut_out_floods(self, sources: Mapping[str, Peer], blame: Callable[[str, Peer], None]) -> None:
        self._shut_out = {ip: until for ip, until in self._shut_out.items() if until > time.monotonic()}
        floods = self._floods(sources) if len(os.listdir("/proc/self/fd")) > FLOOD + len(sources) else []
        self._shut_out |= dict.fromkeys(
            floods[: MOST_SHUT_OUT - len(self._shut_out)], time.monotonic() + SECONDS_SHUT_OUT
        )
        if floods or self._shut_out.keys() != self._filtered:
            self._filtered = set(self._shut_out)
            self._apply(sources)
        for ip in floods:
            there = sorted(peer for source, peer in sources.items() if sockets.host_of(source) == ip)
            if len(there) == 1:
                blame(ip, there[0])
            else:
                whose = ", ".join(map(str, there)) or "no peer"
                self._warn_once(f"{ip}, the address of {whose}, floods the server with connections, and is shut out.")

    def _floods(self, sources: Mapping[str, Peer]) -> list[str]:
        idle: dict[str, int] = defaultdict(int)
        for _, handle in sockets.own_sockets():
            if (source := self._source_of(handle)) and str(source) not in sources:
                idle[source.host] += 1
        return [ip for ip, count in idle.items() if count > FLOOD + self._peers - len(sources)]

    def _apply(self, sources: Mapping[str, Peer]) -> None:
        for _, handle in sockets.own_sockets():
            with suppress(OSError):
                if source := self._source_of(handle):
                    if source.host in self._shut_out and str(source) not in sources:
                        handle.shutdown(socket.SHUT_RDWR)
                elif self._is_at_port(handle) and handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    sockets.admit_all_but(handle, self._shut_out)

    def _is_at_port(self, handle: socket.socket) -> bool:
        return handle.family in (socket.AF_INET, socket.AF_INET6) and handle.getsockname()[1] == self._port

    def _source_of(self, handle: socket.socket) -> Address | None:
        with suppress(OSError):
            if self._is_at_port(handle):
                ip, port, *_ = handle.getpeername()
                return Address(ip.removeprefix("::ffff:") if "." in ip else ip, port)
        return None
