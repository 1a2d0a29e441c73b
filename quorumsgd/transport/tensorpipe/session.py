"""One connection's encryption. A frame shows only its connection, its number and its sizes."""

import json
import math
import secrets
import struct

import torch
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from torch import Tensor

from quorumsgd.messages import DTYPES, Message
from quorumsgd.transport.frames import Frame, Refused, check_frame, decode, parse_json
from quorumsgd.transport.pieces import is_outline, outline_of
from quorumsgd.transport.tensorpipe.cipher import MessageCipher, encrypted_size

_PREFIX = struct.Struct(">16sQ16s")  # session id, number of the message, salt
REQUEST, REPLY = b"request", b"reply"
FORGED = "it does not decrypt: it was forged or altered"


def session_id(frame: Frame) -> bytes:
    return frame.data[:16]


class Session:
    """Its key depends on the pair's key and on the handshake's secret, so nothing from another connection fits.

    Each message has a key of its own, from its direction, its number and a random salt. So no nonce is used twice with
    a key, and no key comes near GCM's limits, however long the connection lasts.

    Without a pair's key anyone could be the peer, so the tensors are sent as they are.
    """

    def __init__(self, pair_key: bytes | None, secret: bytes) -> None:
        self._keyed = pair_key is not None
        self._key = blake3(secret, key=pair_key or bytes(32)).digest()
        self.id = self._derive(b"id")[:16]

    def seal(self, frame: Frame, direction: bytes, number: int) -> Frame:
        """Leave the frame as it is, since it may go to other peers too."""
        head = json.dumps(outline_of(frame.tensors)).encode() + b"\n" + frame.data
        data, cipher = self._seal_head(head, direction, number)
        if not self._keyed:
            return Frame(data, frame.tensors)
        return Frame(data, [cipher.encrypt_tensor(tensor) for tensor in frame.tensors])

    def open(self, frame: Frame, direction: bytes, numbers: range) -> tuple[int, Message]:
        """Return the frame's number, which must be among `numbers`, and its message. This uses the frame up."""
        check_frame(frame)
        number, head, cipher = self._open_head(frame.data, direction, numbers)
        outline, _, header = head.partition(b"\n")
        tensors = _decrypt_tensors(cipher, outline, frame.tensors) if self._keyed else frame.tensors
        try:
            return number, decode(Frame(header, tensors))
        except Refused as refusal:
            raise Refused(str(refusal), proven=True) from None

    def seal_bytes(self, data: bytes, direction: bytes, number: int) -> bytes:
        return self._seal_head(data, direction, number)[0]

    def open_bytes(self, data: bytes, direction: bytes, number: int) -> bytes:
        return self._open_head(data, direction, range(number, number + 1))[1]

    def _seal_head(self, head: bytes, direction: bytes, number: int) -> tuple[bytes, MessageCipher]:
        prefix = _PREFIX.pack(self.id, number, secrets.token_bytes(16))
        cipher = MessageCipher(self._derive(prefix + direction))
        return prefix + cipher.encrypt(head), cipher

    def _open_head(self, data: bytes, direction: bytes, numbers: range) -> tuple[int, bytes, MessageCipher]:
        prefix = data[: _PREFIX.size]
        if len(prefix) < _PREFIX.size or not prefix.startswith(self.id):
            raise Refused("it is not a message of this connection")
        cipher = MessageCipher(self._derive(prefix + direction))
        try:
            head = cipher.decrypt(data[_PREFIX.size :])
        except InvalidTag:
            raise Refused(FORGED) from None
        _, number, _ = _PREFIX.unpack(prefix)
        if number not in numbers:
            raise Refused("it is a replay of an earlier message")
        return number, head, cipher

    def _derive(self, purpose: bytes) -> bytes:
        return blake3(purpose, key=self._key).digest()


def _decrypt_tensors(cipher: MessageCipher, outline_text: bytes, arrived: list[Tensor]) -> list[Tensor]:
    """The outline is the peer's own word. The tensors that came with it may be anyone's."""
    outline = _read_outline(outline_text)
    if len(arrived) != len(outline):
        raise Refused(FORGED)
    tensors = []
    for (dtype_number, *shape), encrypted in zip(outline, arrived, strict=True):
        dtype = DTYPES[dtype_number]
        nbytes = dtype.itemsize * math.prod(shape)
        if encrypted.dtype != torch.uint8 or encrypted.shape != (encrypted_size(nbytes),) or encrypted.storage_offset():
            raise Refused(FORGED)
        if not nbytes:  # torch cannot view every empty tensor as another dtype
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
            continue
        try:
            tensors.append(cipher.decrypt_in_place(encrypted, nbytes).view(dtype).view(shape))
        except InvalidTag:
            raise Refused(FORGED) from None
    return tensors


def _read_outline(text: bytes) -> list[list[int]]:
    try:
        outline: list[list[int]] = parse_json(text)
    except Refused as refusal:
        raise Refused(str(refusal), proven=True) from None
    if not is_outline(outline):
        raise Refused("a tensor has the wrong layout or dtype", proven=True)
    return outline
