"""A server's side of one peer's stream, and the transport that is made of these."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import grpc

from quorumsgd.config.cluster import Peer
from quorumsgd.messages import Message, Outcome
from quorumsgd.transport.base import Joined, Left, Reply, as_outcome, unreadable
from quorumsgd.transport.certificates import Holder
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.grpc.protocol import FOR_NOW, WELCOME
from quorumsgd.transport.pieces import CutShort, Garbled, Limit, ReplyLimit, cut, join
from quorumsgd.transport.queued import QueuedTransport

LAST_WORD_SECONDS = 1.0  # for a peer to take the status that ends its stream


class Request(NamedTuple):
    pieces: list[bytes]
    reply_limit: Limit


class Ending(Exception):
    def __init__(self, code: grpc.StatusCode, detail: str) -> None:
        self.code, self.detail = code, detail


class Stream:
    def __init__(self, transport: "GrpcTransport", peer: Peer, holder: Holder, context: Any, source: str) -> None:
        self._transport, self.peer, self.holder, self._context, self.source = transport, peer, holder, context, source
        self._outbox: SimpleQueue[list[bytes] | Ending] = SimpleQueue()
        self._due: Limit | None = None  # of the reply that is awaited
        self._lock, self._has_left = threading.Lock(), False
        self.closed = threading.Event()

    def open(self, pieces: Iterator[bytes]) -> None:
        self._transport.report(Joined(self.peer.rank, f"from {self.source}"), self)
        if not self._context.add_callback(self._on_closed):
            self._on_closed()
        threading.Thread(target=self._read, args=(pieces,), daemon=True).start()

    def send(self, request: Request) -> None:
        self._due = request.reply_limit
        self._outbox.put(request.pieces)

    def tell(self, piece: bytes) -> None:
        """Send what needs no reply."""
        self._outbox.put([piece])

    def end(self, detail: str, code: grpc.StatusCode = FOR_NOW, advice: str = "") -> None:
        with self._lock:
            if self._has_left:
                return
            self._has_left = True
            self._transport.report(Left(self.peer.rank, detail), self)
        self._outbox.put(Ending(code, f"{detail}. {advice}"))
        if code is FOR_NOW:
            self._context.cancel()
        else:
            threading.Thread(target=self._cancel_unless_closed, daemon=True).start()

    def written(self) -> Iterator[bytes]:
        yield WELCOME
        while isinstance(item := self._outbox.get(), list):
            yield from item
            del item
        self._context.set_code(item.code)
        self._context.set_details(item.detail)

    def _cancel_unless_closed(self) -> None:
        """Cancelling loses the status, but a peer that does not read would hold the writing thread for ever."""
        if not self.closed.wait(LAST_WORD_SECONDS):
            self._context.cancel()

    def _on_closed(self) -> None:
        self.end("the connection closed")
        self.closed.set()

    def _read(self, pieces: Iterator[bytes]) -> None:
        with suppress(grpc.RpcError, CutShort):
            for first in pieces:
                limit = self._due
                if limit is None:
                    self.end("it has sent what nobody asked for")
                    return
                self._due = None
                try:
                    self._deliver(as_outcome(join(first, pieces, limit)[0]))
                except Garbled as refusal:
                    self._deliver(unreadable(str(refusal), proven=True))
                    self.end("its stream makes no sense")
                    return
                except Refused as refusal:
                    self._deliver(unreadable(str(refusal), proven=True))
        self.end("the connection closed")

    def _deliver(self, outcome: Outcome) -> None:
        self._transport.report(Reply(self.peer.rank, outcome, self._transport.clock.now()), self)


class GrpcTransport(QueuedTransport[Stream, Request]):
    """The peers of one role. A reply belongs to the rank in its stream's certificate, so nobody votes twice."""

    def __init__(self, reply_limit: ReplyLimit) -> None:
        super().__init__()
        self._reply_limit = reply_limit
        self.streams: dict[int, Stream] = {}  # each rank's latest
        self.ending: Ending | None = None
        self.lock = threading.Lock()

    def pack(self, request: Message) -> Request:
        limit = self._reply_limit(request)
        return Request(list(cut(request, reply_limit=limit)), limit)

    def put(self, line: Stream, request: Request) -> None:
        line.send(request)

    def drop(self, peer: int, reason: str) -> None:
        self.lines[peer].end(reason)

    def absence(self, peer: int) -> str:
        return "it has not dialled again" if peer in self.streams else "it has not dialled, or TLS has refused it"

    def close(self, finished: bool) -> None:
        with self.lock:
            self.ending = ending = Ending(grpc.StatusCode.OK if finished else FOR_NOW, "the server has ended")
        for stream in self.streams.values():
            stream.end(ending.detail, ending.code)
        end = time.monotonic() + LAST_WORD_SECONDS
        for stream in self.streams.values():
            stream.closed.wait(max(0, end - time.monotonic()))
