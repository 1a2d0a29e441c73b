"""A gateway through which one other server calls this one, and this server's side of all such gateways."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import RunError, printable
from quorumsgd.messages import Message
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Refused, decode, parse_object
from quorumsgd.transport.gateways.channel import Channel, Note, SharedParcel, mapped_frame
from quorumsgd.transport.gateways.fork_server import ForkServer, MemoryCap
from quorumsgd.transport.pieces import Limit
from quorumsgd.transport.server_tracker import ServerTracker
from quorumsgd.transport.tensorpipe.agent import Agent
from quorumsgd.transport.tensorpipe.callee import Callee
from quorumsgd.transport.tensorpipe.handshake import HANDSHAKE_SECONDS, accept_forever

MOST_CALLERS = 16  # at one gateway at a time
FIRST_LINE_BYTES = 1024


class AnsweringGateway(ServerTracker):
    """Runs in the gateway, and is the service that its callee sees."""

    def __init__(self, credentials: Credentials, deadline: float, channel: Channel, order: Note) -> None:
        super().__init__(credentials.me, self)
        self._channel, self._asking, self._limit = channel, threading.Lock(), Limit(*order["request"])
        self._replies: SimpleQueue[Message] = SimpleQueue()
        self._places = threading.Semaphore(MOST_CALLERS)
        agent = Agent("gateway", order["interface"], threads=2)
        self._callee = Callee(agent, credentials, [Peer(*order["peer"])], self, deadline)
        MemoryCap().allow(order["largest"])
        while True:
            self._obey(*channel.receive(1))

    def handle(self, server: int, request: Message) -> Message:
        if not self._limit.admits(request.nbytes, len(request.tensors)):
            request = replace(request, tensors={})
        with self._asking:
            self._channel.send({"kind": "request"}, message=request)
            return self._replies.get()

    def presence(self, server: int, present: bool) -> None:
        self._channel.send({"kind": "presence", "present": present, "finished": server in self.finished})

    def note_refusal(self, refusal: str) -> None:
        self._channel.send({"kind": "refusal", "refusal": refusal})

    def _obey(self, note: Note, descriptors: list[int]) -> None:
        if note["kind"] == "reply":
            self._replies.put(decode(mapped_frame(note, *descriptors)))
        elif self._places.acquire(blocking=False):
            threading.Thread(target=self._attend, args=(*descriptors, note["ip"]), daemon=True).start()
        else:
            os.close(*descriptors)

    def _attend(self, descriptor: int, ip: str) -> None:
        try:
            with socket.socket(fileno=descriptor) as connection, suppress(OSError):
                self._callee.attend(connection, ip)
        finally:
            self._places.release()
        for why in self.turned_away.values():
            self._channel.send({"kind": "turned away", "why": why})


class GatewayAcceptor:
    """Hands each caller at the fixed port to the gateway of the server that it claims to be, which asks for proof."""

    def __init__(
        self,
        fork_server: ForkServer,
        listener: socket.socket,
        servers: Sequence[Peer],
        tracker: ServerTracker,
        order: Note,
    ) -> None:
        self._fork_server, self._tracker, self._order = fork_server, tracker, order | {"kind": "answering"}
        self._servers = {server.slug: server for server in servers}
        self._channels: dict[Peer, Channel] = {}
        self._lock = threading.Lock()
        accept_forever(listener, self._hand_to_gateway)

    def _hand_to_gateway(self, connection: socket.socket, ip: str) -> None:
        connection.settimeout(HANDSHAKE_SECONDS)
        first_line = connection.recv(FIRST_LINE_BYTES, socket.MSG_PEEK).partition(b"\n")[0]
        try:
            server = self._servers.get(str(parse_object(first_line).get("name")))
            if server is None:
                raise Refused("it is no other server of this job")
            self._channel_of(server).send({"kind": "caller", "ip": ip}, [connection.fileno()])
        except (Refused, RunError) as refusal:
            self._tracker.note_refusal(f"a caller from {ip}: {refusal}")

    def _channel_of(self, server: Peer) -> Channel:
        with self._lock:
            if server not in self._channels:
                self._channels[server] = self._fork_server.start(self._order | {"peer": server})
                threading.Thread(target=self._follow, args=(server, self._channels[server]), daemon=True).start()
            return self._channels[server]

    def _follow(self, server: Peer, channel: Channel) -> None:
        with channel.connection, suppress(OSError, Refused, KeyError):
            while True:
                note, _ = channel.receive()
                if note["kind"] == "presence":
                    if note["finished"]:
                        self._tracker.finished.add(server.rank)
                    self._tracker.note_presence(server.rank, bool(note["present"]))
                elif note["kind"] == "turned away":
                    self._tracker.turned_away[server.rank] = printable(str(note["why"]).replace("\n", " "), 2500)
                elif note["kind"] == "refusal":
                    self._tracker.note_refusal(printable(str(note["refusal"])))
                else:
                    self._answer(server, channel.receive_message(note, Limit(*self._order["request"])), channel)
        self._tracker.note_presence(server.rank, False)
        self._tracker.note_refusal(f"what {server} has sent: its gateway has died, and is replaced")
        with self._lock:
            del self._channels[server]

    def _answer(self, server: Peer, request: Message, channel: Channel) -> None:
        reply = self._tracker.service.handle(server.rank, request)
        assert isinstance(reply, Message)
        parcel = SharedParcel(reply)
        channel.send({"kind": "reply", **parcel.note}, [parcel.descriptor])
