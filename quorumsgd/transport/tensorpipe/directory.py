"""For a cluster that knows only its master's address: each process announces its own there for the servers."""

import socket
import threading
import time
from contextlib import suppress

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import InputError, printable
from quorumsgd.system.clock import Clock
from quorumsgd.transport import sockets
from quorumsgd.transport.base import MASTER, WarnOnce
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.floods import FLOODING, SPARE_CONNECTIONS, FloodGuard
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.tensorpipe.handshake import Handshake, OtherJob, accept_forever


class Directory:
    """Runs in server 0. An entry lasts as long as its connection, so a rank is free again once its process is gone."""

    def __init__(
        self, listener: socket.socket, credentials: Credentials, peers: list[Peer], own_port: int, deadline: float
    ) -> None:
        self._credentials, self._peers, self._own_port, self._deadline = credentials, peers, own_port, deadline
        self._addresses: dict[Peer, Address] = {}
        self._warn_once = WarnOnce()
        self._sources: dict[Peer, str] = {}  # the host:port of each one's connection
        accept_forever(listener, self._attend, places=len(peers) + SPARE_CONNECTIONS)
        FloodGuard(listener.getsockname()[1], len(peers)).watch(
            lambda: {source: peer for peer, source in list(self._sources.items())},
            lambda ip, peer: self._warn_once(f"{peer} was refused at {ip}: {FLOODING}."),
        )

    def locate(self, peer: Peer) -> Address | None:
        return self._addresses.get(peer)

    def _attend(self, connection: socket.socket, ip: str) -> None:
        try:
            sockets.keep_alive(connection, self._deadline)
            handshake = Handshake(connection, self._credentials)
            handshake.introduce(self._peers)
            address = Address(ip, handshake.hear_port("announce"))  # never a host of the caller's choosing
            holder = self._addresses.setdefault(handshake.peer, address)
            if holder is not address:
                handshake.say("verdict", {"taken": holder.host})
                raise Refused(f"{handshake.peer} is running already on {holder.host}")
            try:
                self._sources[handshake.peer] = str(Address(*connection.getpeername()))
                handshake.say("verdict")
                self._answer_questions(handshake)
            finally:
                del self._addresses[handshake.peer]
        except Refused as refusal:
            self._warn_once(f"refused a process on {ip}: {refusal}.")

    def _answer_questions(self, handshake: Handshake) -> None:
        while handshake.peer.role == "server":
            wanted = handshake.hear("where", seconds=None).get("peer")
            known = self._addresses | {MASTER: Address(handshake.connection.getsockname()[0], self._own_port)}
            handshake.say("there", {"address": next((known[peer] for peer in known if peer.slug == wanted), None)})
        handshake.hear("nothing", seconds=None)


class Announcement:
    """Keeps this process listed at the master, also after the master restarts."""

    def __init__(self, master: Address, credentials: Credentials, own: Address, deadline: float) -> None:
        self._master, self._credentials, self._own, self._deadline = master, credentials, own, deadline
        self._handshake: Handshake | None = None
        self._lock = threading.Lock()
        self._known: dict[Peer, Address] = {}

    def make(self, seconds: float) -> None:
        """Wait for the master, and raise if it does not come or refuses us."""
        clock, me = Clock(), self._credentials.me
        end = clock.now() + seconds
        while True:
            try:
                self._connect()
                break
            except OtherJob as refusal:
                raise InputError(
                    f"{me} was refused at {self._master}: {refusal}.\nStart it with the master's settings."
                ) from None
            except Refused as refusal:
                raise InputError(f"{me} cannot join the master at {self._master}: {refusal}.") from None
            except OSError as error:
                if clock.now() > end:
                    raise InputError(
                        f"{me} cannot reach the master at {self._master} within {seconds:g} seconds "
                        f"({error.strerror or error}).\n"
                        "Start rank 0 there, and check the address, the ranks and the firewall, or raise patience."
                    ) from None
                time.sleep(0.2)
        threading.Thread(target=self._renew, daemon=True).start()

    def locate(self, peer: Peer) -> Address | None:
        """Ask the master. While it is gone, the last answer stands."""
        with self._lock, suppress(OSError, Refused, TypeError, ValueError):
            if self._handshake is not None:
                self._handshake.say("where", {"peer": peer.slug})
                host, port = self._handshake.hear("there").get("address")  # type: ignore[misc]
                self._known[peer] = Address(socket.inet_ntoa(socket.inet_aton(host)), int(port) % 65536)
        return self._known.get(peer)

    def _connect(self) -> None:
        connection = socket.create_connection(
            (socket.gethostbyname(self._master.host), self._master.port), 2, (self._own.host, 0)
        )
        try:
            sockets.keep_alive(connection, self._deadline)
            handshake = Handshake(connection, self._credentials)
            handshake.introduce([MASTER])
            handshake.say("announce", {"port": self._own.port})
            if holder := handshake.hear("verdict").get("taken"):
                raise Refused(f"its rank is taken by a process on {printable(str(holder))}. Give each its own")
        except BaseException:
            connection.close()
            raise
        self._handshake = handshake

    def _renew(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock, suppress(OSError, Refused):
                if self._handshake is not None and self._handshake.has_ended():
                    self._handshake.connection.close()
                    self._handshake = None
                if self._handshake is None:
                    self._connect()
