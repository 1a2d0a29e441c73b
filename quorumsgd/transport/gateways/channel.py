"""The socket between a server and one gateway: notes in JSON, and the messages that follow some of them."""

import json
import mmap
import os
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch

from quorumsgd.messages import DTYPES, Message
from quorumsgd.transport.frames import MOST_HEADER_BYTES, Frame, Refused, decode, encode, parse_object
from quorumsgd.transport.pieces import Limit, bytes_of, empty_tensors, outline_of

_LENGTH = struct.Struct(">I")
MOST_NOTE_BYTES = 4 * MOST_HEADER_BYTES
ALIGNMENT = 64
Note = dict[str, Any]


class SharedParcel:
    """A server's message in shared memory. It is written once, however many gateways send it."""

    def __init__(self, message: Message) -> None:
        header, tensors = encode(message)
        self.descriptor = os.memfd_create("quorumsgd")
        weakref.finalize(self, os.close, self.descriptor)
        *starts, end = accumulate((-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors), initial=0)
        facts = {"header": header.decode(), "outline": outline_of(tensors), "starts": starts}
        with open(self.descriptor, "wb", closefd=False) as file:
            for start, tensor in zip(starts, tensors, strict=True):
                file.seek(start)
                file.write(bytes_of(tensor))
            file.seek(end)
            file.write(json.dumps(facts).encode())
        self.note = {"facts_at": end}


def mapped_frame(note: Note, descriptor: int) -> Frame:
    """A gateway's view of a shared parcel, which takes none of its own memory."""
    memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    os.close(descriptor)
    facts, tensors = json.loads(memory[note["facts_at"] :]), []
    for (dtype, *shape), start in zip(facts["outline"], facts["starts"], strict=True):
        count = torch.Size(shape).numel()
        flat = torch.frombuffer(memory, dtype=DTYPES[dtype], count=count, offset=start) if count else None
        tensors.append(torch.empty(shape, dtype=DTYPES[dtype]) if flat is None else flat.view(shape))
    return Frame(facts["header"].encode(), tensors)


class Channel:
    """One thread reads it, and any may write. A failure of any kind is an OSError or a Refused."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._writing = connection, threading.Lock()

    def send(self, note: Note, descriptors: Sequence[int] = (), message: Message | None = None) -> None:
        header, tensors = (b"", []) if message is None else encode(message)
        if message is not None:
            note = note | {"header": header.decode(), "outline": outline_of(tensors)}
        text = json.dumps(note).encode()
        data = _LENGTH.pack(len(text)) + text
        with self._writing:
            sent = socket.send_fds(self.connection, [data], descriptors) if descriptors else 0
            for part in (memoryview(data)[sent:], *map(bytes_of, tensors)):
                if part:
                    self.connection.sendall(part)

    def receive(self, most_descriptors: int = 0) -> tuple[Note, list[int]]:
        first, descriptors, _, _ = socket.recv_fds(self.connection, _LENGTH.size, most_descriptors)
        (length,) = _LENGTH.unpack(first + self._read(bytearray(_LENGTH.size - len(first))))
        if length > MOST_NOTE_BYTES:
            raise Refused("its gateway has sent an oversized note")
        return parse_object(self._read(bytearray(length))), descriptors

    def receive_message(self, note: Note, limit: Limit) -> Message:
        """Read the one that follows a note."""
        tensors = empty_tensors(note.get("outline"), limit)
        for tensor in tensors:
            self._read(bytes_of(tensor))
        return decode(Frame(str(note.get("header")).encode(), tensors))

    def hang_up(self) -> None:
        """Wake the reader, and so end the gateway."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _read(self, buffer: bytearray | memoryview) -> bytes:
        left = memoryview(buffer)
        while left:
            if not (count := self.connection.recv_into(left, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the other end is gone")
            left = left[count:]
        return bytes(buffer) if isinstance(buffer, bytearray) else b""
