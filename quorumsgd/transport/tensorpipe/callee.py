"""The answering end of the RPC transport: a fixed port for introductions, and an RPC port that is mostly shut."""

import socket
import threading
from dataclasses import dataclass, field

from quorumsgd.config.cluster import Peer
from quorumsgd.messages import HELLO, Message
from quorumsgd.transport import sockets
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Frame, Refused, encode
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import NOTHING, Agent
from quorumsgd.transport.tensorpipe.handshake import Handshake, OtherJob
from quorumsgd.transport.tensorpipe.session import REPLY, REQUEST, session_id


@dataclass
class _Caller:
    handshake: Handshake
    ip: str
    last_number: int = 0
    gone: threading.Event = field(default_factory=threading.Event)


class Callee:
    """Serves the servers that prove who they are.

    Torch runs its built-in operators for anyone who has a pipe, without asking the codec. So the RPC port takes
    connections only from a proven server's address, and only from its introduction until its first call.
    """

    def __init__(
        self,
        agent: Agent,
        credentials: Credentials,
        servers: list[Peer],
        tracker: ServerTracker,
        deadline: float,
    ) -> None:
        self._agent, self._credentials, self._servers = agent, credentials, servers
        self._tracker, self._deadline = tracker, deadline
        self._callers: dict[int, _Caller] = {}
        self._lock = threading.Lock()
        _, self._rpc_port = sockets.find_listener(agent.ip, agent.port)
        self._set_gate()
        agent.answer = self._answer

    def attend(self, connection: socket.socket, ip: str) -> None:
        """Stay with a caller at the fixed port for as long as it stays."""
        try:
            sockets.keep_alive(connection, self._deadline)
            handshake = Handshake(connection, self._credentials)
            handshake.introduce(self._servers)
            self._stay_with(_Caller(handshake, "127.0.0.1" if sockets.is_loopback(ip) else ip))
        except OtherJob as refusal:
            self._tracker.turned_away[refusal.peer.rank] = f"{refusal}.\nStart it with the server's config."
        except Refused as refusal:
            self._tracker.note_refusal(f"a caller from {ip}: {refusal}")
        finally:
            self._tracker.changed.set()

    def _stay_with(self, caller: _Caller) -> None:
        server = caller.handshake.peer.rank
        with self._lock:
            if server in self._callers:  # it has restarted, or given up on the old connection
                self._callers[server].handshake.hang_up()
            self._callers[server] = caller
            self._set_gate()
            self._tracker.note_presence(server, True)
        try:
            caller.handshake.say("agent", {"port": self._agent.port})
            caller.handshake.hear("finished", seconds=None)
            self._tracker.finished.add(server)
        finally:
            caller.gone.set()
            with self._lock:
                if self._callers.get(server) is caller:
                    del self._callers[server]
                    self._set_gate()
                    self._tracker.note_presence(server, False)

    def _set_gate(self) -> None:
        sockets.admit_only(self._rpc_port, {caller.ip for caller in self._callers.values() if not caller.last_number})

    def _answer(self, frame: Frame) -> Frame:
        try:
            caller, number, request = self._admit(frame)
        except Refused as refusal:
            self._tracker.note_refusal(f"a request: {refusal}")
            return NOTHING
        server = caller.handshake.peer.rank
        answer = Message(HELLO, 0) if request.op == HELLO else self._tracker.reply_to(server, request, caller.gone)
        return caller.handshake.session.seal(encode(answer), REPLY, number)

    def _admit(self, frame: Frame) -> tuple[_Caller, int, Message]:
        with self._lock:
            caller = next(
                (each for each in self._callers.values() if each.handshake.session.id == session_id(frame)), None
            )
            if caller is None:
                raise Refused("it belongs to no connection")
            number, request = caller.handshake.session.open(frame, REQUEST, range(caller.last_number + 1, 2**63))
            is_first, caller.last_number = not caller.last_number, number
            if is_first:
                self._set_gate()
        return caller, number, request
