"""A server's one port: it decides who may open a stream, and ends those that may stay no longer."""

import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import grpc

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import InputError
from quorumsgd.transport.base import MASTER, TurnedAway
from quorumsgd.transport.certificates import Holder, renewal
from quorumsgd.transport.credentials import WANTS_DESCRIPTION, Credentials, check_release
from quorumsgd.transport.floods import FLOODING, SPARE_CONNECTIONS, FloodGuard
from quorumsgd.transport.frames import Refused, parse_object
from quorumsgd.transport.grpc.directory import ServerDirectory
from quorumsgd.transport.grpc.protocol import FOR_GOOD, FOR_NOW, HANDSHAKE_SECONDS, METHOD, SERVICE, options
from quorumsgd.transport.grpc.stream import Ending, GrpcTransport, Stream
from quorumsgd.transport.pieces import ReplyLimit
from quorumsgd.transport.revocations import Revocations
from quorumsgd.transport.sockets import host_of

MOST_HELLO_BYTES = 1 << 16
SECONDS_BETWEEN_DIALS = 0.5  # of one rank
HASTY_DIALS = 20  # more than a sound peer makes in that time
SECONDS_BETWEEN_REPORTS = 60  # of one kind of refusal of one rank


class Hub:
    """It lasts as long as the process."""

    def __init__(
        self,
        credentials: Credentials,
        address: Address,
        peers: Sequence[Peer],
        reply_limits: Mapping[str, ReplyLimit],  # by role
        revocations: Revocations,
        deadline: float,
        directory: ServerDirectory | None = None,
    ) -> None:
        self._credentials, self._revocations, self._directory = credentials, revocations, directory
        self._peers = {peer.slug: peer for peer in peers}
        self.transports = {role: GrpcTransport(limit) for role, limit in reply_limits.items()}
        self._lock = threading.Lock()
        self._dials: dict[Peer, tuple[float, int]] = {}  # when one was last let in, and how many came too soon after
        self._awaited: dict[Peer, Any] = {}
        self._reported: dict[tuple[Peer, str], float] = {}
        self._server = self._serve(address, deadline)
        FloodGuard(address.port, len(peers)).watch(
            self._review_streams, lambda ip, peer: self._report(peer, "flood", ip, FLOODING)
        )

    def _serve(self, address: Address, deadline: float) -> grpc.Server:
        certificate = self._credentials.certificate
        places = 4 * len(self._peers) + 32  # a rank's stream, its next, and two that are still ending
        assert certificate is not None
        limits = [
            ("grpc.so_reuseport", 0),  # a second server at this port must fail
            ("grpc.max_concurrent_streams", 1),
            ("grpc.max_allowed_incoming_connections", len(self._peers) + SPARE_CONNECTIONS),
            ("grpc.server_handshake_timeout_ms", 1000 * HANDSHAKE_SECONDS),
            ("grpc.max_connection_idle_ms", 1000 * HANDSHAKE_SECONDS),
        ]
        handler = grpc.method_handlers_generic_handler(
            SERVICE, {METHOD: grpc.stream_stream_rpc_method_handler(self._attend)}
        )
        server = grpc.server(ThreadPoolExecutor(places), [handler], None, options(deadline) + limits, places)
        tls = grpc.ssl_server_credentials([(certificate.key, certificate.own)], certificate.authority, True)
        try:
            server.add_secure_port(str(address), tls)
        except RuntimeError:
            raise InputError(f"cluster: cannot listen at {address}. Check that nothing else does.") from None
        server.start()
        return server

    def _attend(self, pieces: Iterator[bytes], context: Any) -> Iterator[bytes]:
        holder = Holder.of(context.auth_context()["x509_pem_cert"][0])
        source = unquote(context.peer()).partition(":")[2]
        try:
            peer = self._admit(holder, source)
            identity = self._hear_hello(peer, pieces, context, source)
            if identity == WANTS_DESCRIPTION:
                yield json.dumps(self._credentials.description or {}).encode()
                self._hear_summary(peer, pieces, context)
                yield from self._hints()
            else:
                stream = self._open(peer, holder, pieces, context, source)
                self._introduce_servers(stream)
                yield from stream.written()
        except Ending as ending:
            context.set_code(ending.code)
            context.set_details(ending.detail)

    def _admit(self, holder: Holder, source: str) -> Peer:
        peer = self._peers.get(holder.name)
        if peer is None:
            raise Ending(FOR_GOOD, f"the job has no {holder.name}. Have the server resumed with more workers.")
        if flaw := self._flaw_of(holder):
            self._report(peer, "certificate", source, flaw)
            raise Ending(FOR_GOOD, f"{flaw}. {renewal(holder.name)}")
        if holder.serial > self._serial_of(peer):
            self._revocations.refresh([holder])
        with self._lock:
            last, hasty = self._dials.get(peer, (-SECONDS_BETWEEN_DIALS, 0))
            is_hasty = time.monotonic() - last < SECONDS_BETWEEN_DIALS
            self._dials[peer] = (last, hasty + 1) if is_hasty else (time.monotonic(), 0)
        if is_hasty:
            if hasty >= HASTY_DIALS:
                self._report(peer, "flood", source, FLOODING)
            raise Ending(FOR_NOW, "it dials too often")
        return peer

    def _hear_hello(self, peer: Peer, pieces: Iterator[bytes], context: Any, source: str) -> dict[str, Any]:
        first = self._next_piece(peer, pieces, context)
        try:
            hello = parse_object(first if len(first) <= MOST_HELLO_BYTES else b"null")
            check_release(hello)
            if not isinstance(identity := hello.get("identity"), dict):
                raise Refused("it does not speak this protocol")
            if identity != WANTS_DESCRIPTION and (difference := self._credentials.difference(peer, identity)):
                raise Refused(difference)
        except Refused as refusal:
            self._report(peer, "job", source, str(refusal))
            raise Ending(FOR_GOOD, f"{str(refusal)[:2000]}.\nStart it with the server's config and data.") from None
        return identity

    def _hear_summary(self, peer: Peer, pieces: Iterator[bytes], context: Any) -> None:
        if self._credentials.take_summary is not None:
            with suppress(Refused):
                self._credentials.take_summary(peer, parse_object(self._next_piece(peer, pieces, context)))

    def _next_piece(self, peer: Peer, pieces: Iterator[bytes], context: Any) -> bytes:
        """Each rank can keep only one thread waiting here."""
        if (earlier := self._awaited.get(peer)) is not None:
            earlier.cancel()
        self._awaited[peer] = context
        try:
            return next(pieces)
        except (StopIteration, grpc.RpcError):
            raise Ending(FOR_NOW, "it has said nothing") from None
        finally:
            if self._awaited.get(peer) is context:
                del self._awaited[peer]

    def _open(self, peer: Peer, holder: Holder, pieces: Iterator[bytes], context: Any, source: str) -> Stream:
        """The newer stream wins, since behind a NAT the older may be dead without anyone's knowing."""
        transport = self.transports[peer.role]
        stream = Stream(transport, peer, holder, context, source)
        with transport.lock:
            if transport.ending is not None:
                raise Ending(transport.ending.code, transport.ending.detail)
            if (older := transport.streams.get(peer.rank)) and not self._end_if_flawed(older):
                older.end(f"a process at {source} has taken its place", FOR_GOOD, "Give each process its own rank.")
            transport.streams[peer.rank] = stream
            stream.open(pieces)
        return stream

    def _introduce_servers(self, stream: Stream) -> None:
        """A new stream learns where the servers are, and every stream learns of a server at a new address."""
        if self._directory is None:
            return
        with self._lock:  # so that no stream gets an older list after a newer one
            before = self._hints()
            if stream.peer.role == "server":
                self._directory.note(stream.peer.rank, host_of(stream.source))
            hints = self._hints()
            for listener in [stream] if hints == before else self._streams():
                for piece in hints:
                    listener.tell(piece)

    def _hints(self) -> list[bytes]:
        if self._directory is None or self._credentials.me != MASTER:
            return []
        return [self._directory.hints()]

    def _streams(self) -> list[Stream]:
        return [stream for transport in self.transports.values() for stream in list(transport.streams.values())]

    def _serial_of(self, peer: Peer) -> int:
        stream = self.transports[peer.role].streams.get(peer.rank)
        return stream.holder.serial if stream else 0

    def _flaw_of(self, holder: Holder) -> str | None:
        return "its certificate is revoked" if self._revocations.is_revoked(holder) else holder.expiry()

    def _end_if_flawed(self, stream: Stream) -> bool:
        if flaw := self._flaw_of(stream.holder):
            stream.end(flaw, FOR_GOOD, renewal(stream.holder.name))
        return bool(flaw)

    def _report(self, peer: Peer, kind: str, source: str, reason: str) -> None:
        if time.monotonic() - self._reported.get((peer, kind), -SECONDS_BETWEEN_REPORTS) >= SECONDS_BETWEEN_REPORTS:
            self._reported[peer, kind] = time.monotonic()
            self.transports[peer.role].report(TurnedAway(peer.rank, f"refused at {source}: {reason}"))

    def _review_streams(self) -> dict[str, Peer]:
        """End those whose certificates have become void, and return where each comes from."""
        self._revocations.refresh([])
        streams = self._streams()
        for stream in streams:
            self._end_if_flawed(stream)
        return {stream.source: stream.peer for stream in streams}
