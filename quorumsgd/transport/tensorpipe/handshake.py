"""The talk at a process's fixed port, in lines of JSON: who both sides are, and where the RPC agent listens.

Only the first line of each side is in the clear: its release, its rank and a fresh public key.
The connection then stays open, so that each side notices when the other is gone.
"""

import base64
import json
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import shown
from quorumsgd.system.clock import Clock
from quorumsgd.transport.credentials import (
    MOST_DESCRIPTION_BYTES,
    MOST_SUMMARY_BYTES,
    SURVEY,
    WANTS_DESCRIPTION,
    Credentials,
    Offer,
    check_release,
    own_release,
)
from quorumsgd.transport.frames import Refused, parse_object
from quorumsgd.transport.tensorpipe.session import Session

MOST_LINE_BYTES = 1 << 16
HANDSHAKE_SECONDS = 10


class OtherJob(Refused):
    """The peer proved who it is, and its config differs."""

    def __init__(self, peer: Peer, difference: str) -> None:
        super().__init__(difference)
        self.peer = peer


class Handshake:
    def __init__(self, connection: socket.socket, credentials: Credentials) -> None:
        self.connection, self._credentials = connection, credentials
        self.peer: Peer
        self.session: Session
        self._received, self._most_bytes = b"", MOST_LINE_BYTES
        self._said = self._heard = 0
        self._saying = threading.Lock()

    def introduce(self, expected: list[Peer]) -> None:
        """Both sides run this. It raises Refused unless the other is an expected peer, with our key and our job."""
        self._prove(expected)
        self.say("identity", self._credentials.identity_for(self.peer))
        theirs = self.hear("identity")
        if theirs == WANTS_DESCRIPTION:
            self.say("description", self._credentials.description)
            if self._credentials.take_summary is not None:
                self._most_bytes = 2 * MOST_SUMMARY_BYTES  # base64 adds a third
                self._credentials.take_summary(self.peer, self.hear("summary"))
            raise ConnectionResetError("it has only asked for the description of the data")
        if difference := self._credentials.difference(self.peer, theirs):
            raise OtherJob(self.peer, difference)

    def ask_for_description(self, expected: list[Peer], offer: Offer) -> dict[str, Any]:
        """A worker's side in place of `introduce`."""
        self._prove(expected)
        self.say("identity", WANTS_DESCRIPTION)
        self.hear("identity")
        self._most_bytes = 2 * MOST_DESCRIPTION_BYTES
        description = self.hear("description")
        if SURVEY in description:
            self.say("summary", offer(description))
        return description

    def _prove(self, expected: list[Peer]) -> None:
        me, keyed = self._credentials.me, self._credentials.keys is not None
        own_key = X25519PrivateKey.generate()  # so that a key file that is stolen later opens no recorded traffic
        mine = own_release() | {
            "name": me.slug,
            "keyed": keyed,
            "public": own_key.public_key().public_bytes_raw().hex(),
        }
        self._write(mine)
        theirs = self._read(HANDSHAKE_SECONDS)
        check_release(theirs)
        peer = next((peer for peer in expected if peer.slug == theirs.get("name")), None)
        if peer is None:
            raise Refused(f"it calls itself {shown(theirs.get('name'))}. Check the ranks against the config's cluster")
        if theirs.get("keyed") != keyed:
            raise Refused("only one side has keys. Set `keys` on both")
        sides = sorted([(me.slug, mine["public"]), (peer.slug, theirs.get("public"))])
        secret = _agree(own_key, theirs.get("public")) + json.dumps(sides).encode()
        self.peer, self.session = peer, Session(self._credentials.key_for(peer), secret)
        self.say("proof")  # nothing about the job is told before the other has shown its key
        self.hear("proof")

    def say(self, topic: str, content: Mapping[str, Any] | None = None) -> None:
        text = json.dumps(dict(content or {})).encode()
        with self._saying:
            self._said += 1
            sealed = self.session.seal_bytes(text, _direction(self._credentials.me, topic), self._said)
            self._write({"sealed": base64.b64encode(sealed).decode()})

    def hear(self, topic: str, seconds: float | None = HANDSHAKE_SECONDS) -> dict[str, Any]:
        line = self._read(seconds)
        self._heard += 1
        try:
            sealed = base64.b64decode(line["sealed"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise Refused("it does not speak this protocol") from None
        try:
            text = self.session.open_bytes(sealed, _direction(self.peer, topic), self._heard)
        except Refused:
            raise Refused("its key differs from ours. Copy both key files from the same `quorumsgd keys`") from None
        return parse_object(text)

    def hear_port(self, topic: str) -> int:
        port = self.hear(topic).get("port")
        if type(port) is not int or not 0 < port < 65536:
            raise Refused("it names no port")
        return port

    def has_ended(self) -> bool:
        """For a side that expects nothing: whether the other has hung up, or has spoken out of turn."""
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        return bool(watch.poll(0))

    def hang_up(self) -> None:
        """Wake whichever thread is listening."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _write(self, content: Mapping[str, Any]) -> None:
        self.connection.sendall(json.dumps(content).encode() + b"\n")

    def _read(self, seconds: float | None) -> dict[str, Any]:
        # One limit for the whole line, so that a trickle of bytes cannot keep us here.
        timeouts = repeat(None) if seconds is None else Clock().countdown(seconds)
        while b"\n" not in self._received:
            if len(self._received) > self._most_bytes:
                raise Refused("it sent an oversized line")
            chunk = self._receive(timeouts)
            if not chunk:
                raise ConnectionResetError("the connection closed")
            self._received += chunk
        line, _, self._received = self._received.partition(b"\n")
        return parse_object(line)

    def _receive(self, timeouts: Iterator[float | None]) -> bytes:
        for timeout in timeouts:
            self.connection.settimeout(timeout)
            try:
                return self.connection.recv(MOST_LINE_BYTES)
            except TimeoutError as error:
                if error.errno is not None:  # the kernel has given up on the peer
                    raise
        raise TimeoutError("timed out")


def _agree(own_key: X25519PrivateKey, their_public: Any) -> bytes:
    try:
        return own_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(their_public)))
    except (TypeError, ValueError):
        raise Refused("it does not speak this protocol") from None


def _direction(speaker: Peer, topic: str) -> bytes:
    return f"{speaker.slug} says {topic}".encode()


def accept_forever(listener: socket.socket, attend: Callable[[socket.socket, str], None], places: int = 256) -> None:
    """In the background, give each caller a thread until `attend` returns, for so many callers at a time."""
    free = threading.Semaphore(places)

    def serve(connection: socket.socket, ip: str) -> None:
        try:
            with connection, suppress(OSError):
                attend(connection, ip)
        finally:
            free.release()

    def accept() -> None:
        while free.acquire():
            try:
                connection, (ip, _) = listener.accept()
            except OSError:
                free.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=serve, args=(connection, ip), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
