"""A gateway that calls one peer, and the server's transport through such gateways."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import RunError, printable
from quorumsgd.messages import Failure, Message, Outcome
from quorumsgd.transport import sockets
from quorumsgd.transport.base import Change, Joined, Left, Locate, Reply, TurnedAway, unreadable
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.gateways.channel import Channel, Note, SharedParcel, mapped_frame
from quorumsgd.transport.gateways.fork_server import ForkServer, MemoryCap
from quorumsgd.transport.pieces import NO_TENSORS, Limit, ReplyLimit
from quorumsgd.transport.queued import QueuedTransport
from quorumsgd.transport.tensorpipe.agent import MOST_IDS, Agent
from quorumsgd.transport.tensorpipe.link import LONGEST_BACKOFF, Connection, Link

DIED = "its gateway has died, as it does of garbage or of an oversized message, and is replaced"
LAST_WORD_SECONDS = 2.0


class CallingGateway:
    """Runs in the gateway. Connections are numbered, so that a request never goes down a later one."""

    def __init__(self, credentials: Credentials, deadline: float, channel: Channel, order: Note) -> None:
        self._channel, self._connections = channel, 0
        self._current: Connection | None = None
        self._addresses: SimpleQueue[Address | None] = SimpleQueue()
        self._link: Link | None = None
        agent = Agent("gateway", "lo", threads=1)
        sockets.close_listener(agent.ip, agent.port)
        self._memory, self._largest_reply = MemoryCap(), order["largest"]
        self._memory.allow(self._largest_reply)
        self._link = Link(agent, credentials, Peer(*order["peer"]), self._locate, deadline, MOST_IDS, self._report)
        while True:
            self._obey(*channel.receive(1))

    def _obey(self, note: Note, descriptors: list[int]) -> None:
        if note["kind"] == "there":
            self._addresses.put(note["address"] and Address(*note["address"]))
        elif note["kind"] == "request":
            request, connection = mapped_frame(note, *descriptors), self._current
            if connection is not None and note["connection"] == self._connections:
                encrypted_copy = sum(tensor.nbytes for tensor in request.tensors)
                self._memory.allow(self._largest_reply + encrypted_copy)
                connection.ask(request, partial(self._pass_on, note["connection"], Limit(*note["limit"])))
        elif self._link is not None:
            self._link.close(finished=True)
            os._exit(0)

    def _locate(self, _: Peer) -> Address | None:
        self._channel.send({"kind": "where", "absence": self._link.absence if self._link else "not connected"})
        return self._addresses.get()

    def _report(self, change: Change, connection: Connection | None) -> None:
        if isinstance(change, Joined):
            self._connections, self._current = self._connections + 1, connection
        self._channel.send({"kind": type(change).__name__, "detail": change.detail, "connection": self._connections})

    def _pass_on(self, connection: int, limit: Limit, outcome: Outcome) -> None:
        if isinstance(outcome, Message):
            try:
                limit.check(outcome.nbytes, len(outcome.tensors))
                self._channel.send({"kind": "reply", "connection": connection}, message=outcome)
                return
            except Refused as refusal:
                outcome = unreadable(str(refusal), proven=True)
        facts = {"detail": outcome.detail, "proven": outcome.proven, "in_attack": outcome.in_attack}
        self._channel.send({"kind": "failure", "connection": connection, **facts})


@dataclass
class _Line:
    channel: Channel
    number: int
    due: Limit | None = None  # of the reply that is awaited
    why_dropped: str | None = None


class GatewayTransport(QueuedTransport[_Line, tuple[SharedParcel, Limit]]):
    def __init__(
        self,
        fork_server: ForkServer,
        peers: Sequence[Peer],
        locate: Locate,
        reply_limit: ReplyLimit,
        largest: int,
    ) -> None:
        super().__init__()
        self._fork_server, self._locate, self._reply_limit = fork_server, locate, reply_limit
        self._largest = largest
        self._closed = threading.Event()
        self._channels: dict[int, Channel] = {}
        self._absences: dict[int, str] = {}
        self._keepers = [threading.Thread(target=self._keep_gateway, args=(peer,), daemon=True) for peer in peers]
        for keeper in self._keepers:
            keeper.start()

    def pack(self, request: Message) -> tuple[SharedParcel, Limit]:
        return SharedParcel(request), self._reply_limit(request)

    def put(self, line: _Line, request: tuple[SharedParcel, Limit]) -> None:
        parcel, line.due = request
        with suppress(OSError):  # its keeper reports that
            note = {"kind": "request", "connection": line.number, "limit": line.due, **parcel.note}
            line.channel.send(note, [parcel.descriptor])

    def drop(self, peer: int, reason: str) -> None:
        self.lines[peer].why_dropped = reason
        self.lines[peer].channel.hang_up()

    def absence(self, peer: int) -> str:
        return self._absences.get(peer, "not connected")

    def close(self, finished: bool) -> None:
        self._closed.set()
        for channel in list(self._channels.values()) if finished else ():
            with suppress(OSError):
                channel.send({"kind": "finished"})
        end = self.clock.now() + LAST_WORD_SECONDS * finished
        for keeper in self._keepers:
            keeper.join(max(0, end - self.clock.now()))
        for channel in list(self._channels.values()):
            channel.hang_up()

    def _keep_gateway(self, peer: Peer) -> None:
        backoff = 0.02
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                channel = self._fork_server.start({"kind": "calling", "peer": peer, "largest": self._largest})
            except (RunError, OSError) as error:
                self._absences[peer.rank] = f"it has no gateway: {error}"
            else:
                self._channels[peer.rank] = channel
                with channel.connection:
                    self._follow(peer, channel)
            backoff = 0.02 if time.monotonic() - started > LONGEST_BACKOFF else min(2 * backoff, LONGEST_BACKOFF)
            self._closed.wait(backoff)

    def _follow(self, peer: Peer, channel: Channel) -> None:
        """Pass on what one gateway says, until it dies."""
        line, rank = None, peer.rank
        with suppress(OSError, Refused, KeyError):
            while True:
                note, _ = channel.receive()
                kind, detail = note["kind"], printable(str(note.get("detail")), 2500)
                if kind == "where":
                    self._absences[rank] = printable(str(note["absence"]))
                    channel.send({"kind": "there", "address": self._locate(peer)})
                elif kind == "Joined" and line is None:
                    line = _Line(channel, note["connection"])
                    self.report(Joined(rank, detail), line)
                elif kind == "Left" and line is not None:
                    self.report(Left(rank, detail), line)
                    line = None
                elif kind == "TurnedAway":
                    self.report(TurnedAway(rank, detail))
                else:
                    self._take_reply(rank, line, note, channel)
        if line is not None:
            self.report(Left(rank, line.why_dropped or DIED), line)
        elif self._absences.get(rank) != DIED and not self._closed.is_set():
            self.report(TurnedAway(rank, f"refused: {DIED}"))
        self._absences[rank] = line and line.why_dropped or DIED

    def _take_reply(self, rank: int, line: _Line | None, note: Note, channel: Channel) -> None:
        is_due = line is not None and line.number == note["connection"] and line.due is not None
        outcome: Outcome
        if note["kind"] == "reply":  # one that a lost connection has overtaken must still be read
            outcome = channel.receive_message(note, line.due or NO_TENSORS if line and is_due else Limit(self._largest))
        else:
            detail = printable(str(note["detail"]), 2500)
            outcome = Failure("rejected", detail, bool(note["proven"]), in_attack=bool(note["in_attack"]))
        if line is not None and is_due:
            line.due = None
            self.report(Reply(rank, outcome, self.clock.now()), line)
