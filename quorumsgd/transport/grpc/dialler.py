"""The end that dials a server, and then answers it. It listens nowhere."""

import json
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from queue import SimpleQueue
from typing import Any

import grpc

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.errors import cause, printable
from quorumsgd.messages import error_reply
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.certificates import Certificate, renewal
from quorumsgd.transport.credentials import SURVEY, WANTS_DESCRIPTION, Credentials, Offer, own_release
from quorumsgd.transport.frames import Refused, parse_object
from quorumsgd.transport.grpc.directory import HINTS, ServerDirectory
from quorumsgd.transport.grpc.protocol import FOR_GOOD, HANDSHAKE_SECONDS, METHOD, SERVICE, WELCOME, options
from quorumsgd.transport.pieces import CutShort, Limit, SpareMemory, cut, join
from quorumsgd.transport.server_tracker import ServerTracker

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
PAUSE_IF_TURNED_AWAY = 10.0

# OpenSSL's reasons not to accept a certificate.
_FLAWS = {
    9: "its certificate is not valid yet. Check both clocks",
    10: "its certificate has expired",
    26: "it holds a worker's certificate, and poses as a server",
    62: "it holds the certificate of another server. Check the order of cluster.servers",
}
_OTHER_AUTHORITY = "its certificate is another job's. Copy both sides' files from the same `quorumsgd keys`"

Outbox = SimpleQueue[Iterable[bytes] | None]


@dataclass
class Dialler:
    credentials: Credentials
    server: Peer
    address: Address | None  # None until the directory has it
    deadline: float
    directory: ServerDirectory | None = None

    def keep_answering(self, tracker: ServerTracker, limit: Limit) -> None:
        threading.Thread(target=self._keep_dialling, args=(tracker, limit), daemon=True).start()

    def ask_for_description(self, tracker: ServerTracker, offer: Offer) -> dict[str, Any] | None:
        if self.address is None:
            return None
        description = None
        with self._dialled(WANTS_DESCRIPTION, tracker, HANDSHAKE_SECONDS) as (call, outbox):
            description = parse_object(next(call, b""))
            if SURVEY in description:
                outbox.put([json.dumps(offer(description)).encode()])
            self._take_hints(next(call, b""))
        return description

    @property
    def _certificate(self) -> Certificate:
        assert self.credentials.certificate is not None
        return self.credentials.certificate

    def _keep_dialling(self, tracker: ServerTracker, limit: Limit) -> None:
        pause, rank = FIRST_PAUSE, self.server.rank
        while True:
            self._look_up()
            with self._dialled(self.credentials.identity_for(self.server), tracker) as (call, outbox):
                if next(call, None) == WELCOME:
                    pause = FIRST_PAUSE
                    tracker.turned_away.pop(rank, None)
                    self._answer(call, outbox, tracker, limit)
                tracker.finished.add(rank)  # any other end of a stream raises
            tracker.changed.set()
            time.sleep(PAUSE_IF_TURNED_AWAY if rank in tracker.turned_away else pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _look_up(self) -> None:
        """Before each dial, since a server may have come back on another host."""
        while self.directory is not None:
            self.address = self.directory.locate(self.server)
            if self.address is not None:
                return
            time.sleep(FIRST_PAUSE)

    def _take_hints(self, piece: bytes) -> bool:
        """Return whether it is the master's list of servers. A config that lists them itself has no use for it."""
        are_hints = self.server == MASTER and piece.startswith(HINTS)
        if are_hints and self.directory is not None:
            self.directory.take_hints(piece)
        return are_hints

    def _answer(self, call: Any, outbox: Outbox, tracker: ServerTracker, limit: Limit) -> None:
        gone = threading.Event()
        if not call.add_callback(gone.set):
            gone.set()
        tracker.note_presence(self.server.rank, True)
        outbox.put(self._replies(call, gone, tracker, limit))
        gone.wait()
        tracker.note_presence(self.server.rank, False)
        if call.code() is not grpc.StatusCode.OK:
            raise call

    def _replies(self, call: Any, gone: threading.Event, tracker: ServerTracker, limit: Limit) -> Iterator[bytes]:
        """gRPC's sending thread runs this, which saves waking another for each reply."""
        memory = SpareMemory()
        try:
            for first in call:
                if self._take_hints(first):
                    continue
                request, reply_limit = join(first, call, limit, memory.empty)
                answer = tracker.reply_to(self.server.rank, request, gone)
                try:
                    yield from cut(answer, reply_limit)
                except (RuntimeError, TypeError, ValueError) as error:  # such as a sparse tensor from a plug-in
                    yield from cut(error_reply(request, f"its reply cannot be sent: {cause(error)}"))
                del request, answer
        except Refused as refusal:
            tracker.note_refusal(f"a request of {self.server}: {refusal}")
            call.cancel()
        except (CutShort, grpc.RpcError):
            return

    @contextmanager
    def _dialled(
        self, identity: Mapping[str, str], tracker: ServerTracker, seconds: float | None = None
    ) -> Iterator[tuple[Any, Outbox]]:
        """Open a stream, and note how it has failed if it does."""
        certificate, outbox = self._certificate, Outbox()
        tls = grpc.ssl_channel_credentials(certificate.authority, certificate.key, certificate.own)
        own = [
            ("grpc.ssl_target_name_override", self.server.slug),  # its name in its certificate, wherever it is
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),  # they would keep a copy of what was sent
            ("grpc.use_local_subchannel_pool", 1),  # so that each dial is made at once
        ]
        outbox.put([json.dumps(own_release() | {"identity": dict(identity)}).encode()])
        with grpc.secure_channel(f"dns:///{self.address}", tls, options(self.deadline) + own) as channel:
            try:
                attend = channel.stream_stream(f"/{SERVICE}/{METHOD}")
                yield attend(chain.from_iterable(iter(outbox.get, None)), seconds), outbox
            except Refused as refusal:
                tracker.note_refusal(f"what {self.server} has sent: {refusal}")
            except grpc.RpcError as error:
                self._note_failure(error, tracker)
            finally:
                outbox.put(None)

    def _note_failure(self, error: Any, tracker: ServerTracker) -> None:
        holder = self._certificate.holder
        if error.code() is FOR_GOOD:
            tracker.turned_away[self.server.rank] = printable(error.details().replace("\n", " "), 2500)
        elif expiry := holder.expiry():
            tracker.turned_away[self.server.rank] = f"{expiry}. {renewal(holder.name)}"
        elif "failed to connect" in error.details() or "resol" in error.details():
            self._diagnose(tracker)

    def _diagnose(self, tracker: ServerTracker) -> None:
        """gRPC does not say why TLS has failed, so ask again by hand."""
        assert self.address is not None
        tls = ssl.create_default_context(cadata=self._certificate.authority.decode())
        tls.set_alpn_protocols(["h2"])
        try:
            with socket.create_connection(self.address, HANDSHAKE_SECONDS) as line, suppress(ConnectionError):
                tls.wrap_socket(line, server_hostname=self.server.slug).close()
        except ssl.SSLCertVerificationError as error:
            tracker.note_refusal(f"{self.server} at {self.address}: {_FLAWS.get(error.verify_code, _OTHER_AUTHORITY)}")
        except ssl.SSLEOFError:
            pass  # a server that is ending, or whose port is full
        except ssl.SSLError:
            tracker.note_refusal(f"{self.address}: it speaks no TLS. Check the port, and transport on both sides")
        except (OSError, UnicodeError) as error:
            tracker.note_unreachable(f"{self.address}: {getattr(error, 'strerror', None) or error}")
