"""A server's line to one peer. A thread of its own dials it, and dials again when it is lost."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.messages import HELLO, Message, Outcome
from quorumsgd.system.clock import Clock
from quorumsgd.transport import sockets
from quorumsgd.transport.base import Change, Joined, Left, Locate, TurnedAway, as_outcome, unreadable
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Frame, Refused, encode
from quorumsgd.transport.tensorpipe.agent import Agent
from quorumsgd.transport.tensorpipe.handshake import HANDSHAKE_SECONDS, Handshake
from quorumsgd.transport.tensorpipe.session import REPLY, REQUEST

LONGEST_POLL = 0.5  # between knocks at a closed port, which cost nothing
LONGEST_BACKOFF = 10.0  # between connections that do not last, each of which uses up an id

_PIPE_USERS: Counter[tuple[str, int]] = Counter()  # so that a liar cannot have another peer's pipe severed
_PIPE_LOCK = threading.Lock()


@dataclass
class Connection:
    agent: Agent
    handshake: Handshake
    target: Any
    on_break: Callable[["Connection"], None]
    calls: int = 0

    def send(self, request: Frame, done: Callable[[Frame | None], None]) -> None:
        self.calls += 1

        def finish(frame: Frame | None) -> None:
            if frame is None:
                self.on_break(self)
            done(frame)

        self.agent.call(self.target, self.handshake.session.seal(request, REQUEST, self.calls), finish)

    def ask(self, request: Frame, done: Callable[[Outcome], None]) -> None:
        """If the pipe breaks, `done` is not called: the link reports that."""
        self.send(request, lambda frame: None if frame is None else done(self._outcome(frame)))

    def _outcome(self, frame: Frame) -> Outcome:
        try:
            return as_outcome(self.open(frame))
        except Refused as refusal:
            return unreadable(refusal.args[0], refusal.proven)

    def open(self, frame: Frame) -> Message:
        return self.handshake.session.open(frame, REPLY, range(self.calls, self.calls + 1))[1]


@dataclass
class Link:
    agent: Agent
    credentials: Credentials
    peer: Peer
    locate: Locate  # asked at each dial, since a peer may announce a new address
    deadline: float
    dials_left: int  # its share of the agent's ids, so that one flapping peer cannot lock the others out
    report: Callable[[Change, Connection | None], None]
    connection: Connection | None = None

    def __post_init__(self) -> None:
        self._closed = threading.Event()
        self._losing = threading.Lock()
        self._refusal = ""
        self.address: Address | None = None
        self.absence = "not connected"
        threading.Thread(target=self._keep_dialling, daemon=True).start()

    def close(self, finished: bool) -> None:
        self._closed.set()
        if (connection := self.connection) is not None:
            with suppress(OSError):
                if finished:
                    connection.handshake.say("finished")
            connection.handshake.hang_up()

    def drop(self, connection: Connection, detail: str | None = None) -> None:
        """End a connection. The pipe, the handshake's socket and the caller may each find that it is of no use."""
        with self._losing:
            if self.connection is connection:
                self.connection = None
                if not self._closed.is_set():
                    self.report(Left(self.peer.rank, detail or "the connection closed"), connection)
        connection.handshake.hang_up()

    def _keep_dialling(self) -> None:
        poll = backoff = 0.02
        while not self._closed.is_set() and self.dials_left:
            started, dials = time.monotonic(), self.dials_left
            try:
                self._dial()
            except Refused as refusal:
                self._refuse(str(refusal))
            except OSError as error:
                self.absence = f"not connected at {self.address or 'an unknown address'} ({error.strerror or error})"
            if dials == self.dials_left:
                poll = min(2 * poll, LONGEST_POLL)
                self._closed.wait(poll)
            else:
                backoff = 0.02 if time.monotonic() - started > LONGEST_BACKOFF else min(2 * backoff, LONGEST_BACKOFF)
                self._closed.wait(backoff)
        if not self.dials_left:
            self._refuse("it has reconnected too often. Restart the server with --resume")

    def _dial(self) -> None:
        self.address = address = self.locate(self.peer)
        if address is None:
            self.absence = "it has not announced itself at the master"
            return
        with socket.create_connection((socket.gethostbyname(address.host), address.port), 2) as line:
            sockets.keep_alive(line, self.deadline)
            self._stay_connected(Handshake(line, self.credentials))

    def _refuse(self, reason: str) -> None:
        if reason != self._refusal:
            self.report(TurnedAway(self.peer.rank, f"refused at {self.address}: {reason}"), None)
        self._refusal = reason

    def _stay_connected(self, handshake: Handshake) -> None:
        handshake.introduce([self.peer])
        port, ip = handshake.hear_port("agent"), handshake.connection.getpeername()[0]
        # The host is never the peer's to name, or it could point the server at any machine.
        pipe = ("127.0.0.1" if sockets.is_loopback(ip) else ip, port)
        self.dials_left -= 1
        connection = Connection(self.agent, handshake, self.agent.add_peer(*pipe), self.drop)
        with _PIPE_LOCK:
            _PIPE_USERS[pipe] += 1
        try:
            self._greet(connection)
            self._hold(connection)
        finally:
            self.agent.remove_peer(connection.target)
            with _PIPE_LOCK:
                _PIPE_USERS[pipe] -= 1
                if not _PIPE_USERS[pipe]:
                    del _PIPE_USERS[pipe]
                    sockets.sever(*pipe)

    def _greet(self, connection: Connection) -> None:
        """Make the first call, which lays the pipe while the peer's RPC port is open to us."""
        replies: SimpleQueue[Frame | None] = SimpleQueue()
        connection.send(encode(Message(HELLO, 0)), replies.put)
        reply = None
        for left in Clock().countdown(HANDSHAKE_SECONDS):
            with suppress(Empty):
                reply = replies.get(timeout=left)
                break
        if reply is None:
            raise Refused("its fixed port answers, but its RPC port does not. Let servers reach all its TCP ports")
        connection.open(reply)

    def _hold(self, connection: Connection) -> None:
        with self._losing:
            self.connection, self._refusal = connection, ""
            self.report(Joined(self.peer.rank, f"at {self.address}"), connection)
        try:
            connection.handshake.hear("nothing", seconds=None)
        except (OSError, Refused) as error:
            self.drop(connection, getattr(error, "strerror", None))
        self.drop(connection)
