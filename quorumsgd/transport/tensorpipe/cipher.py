"""AES-256-GCM for one message: first its head, and then its tensors in pieces."""

from itertools import count

import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from quorumsgd.transport.pieces import bytes_of

PIECE_BYTES = 1 << 19  # small enough to stay in the CPU's cache; the library takes at most 2 GiB at once
TAG_BYTES = 16


def encrypted_size(nbytes: int) -> int:
    pieces = -(-nbytes // PIECE_BYTES)
    return nbytes + pieces * TAG_BYTES


class MessageCipher:
    """Its key must serve no other message. Nonces count the pieces, so a piece fits only its own place.

    Decryption raises `InvalidTag` for anything that was not encrypted with this key, in this order.
    """

    def __init__(self, key: bytes) -> None:
        self._aead, self._pieces = AESGCM(key), count()

    def encrypt(self, data: bytes) -> bytes:
        return self._aead.encrypt(self._next_nonce(), data, None)

    def decrypt(self, data: bytes) -> bytes:
        return self._aead.decrypt(self._next_nonce(), data, None)

    def encrypt_tensor(self, tensor: Tensor) -> Tensor:
        """Return a new tensor of bytes, in which each piece is followed by its tag."""
        encrypted = torch.empty(encrypted_size(tensor.nbytes), dtype=torch.uint8, device="cpu")
        source, target = bytes_of(tensor), bytes_of(encrypted)
        for plain, sealed in _places(tensor.nbytes):
            self._aead.encrypt_into(self._next_nonce(), source[plain], None, target[sealed])
        return encrypted

    def decrypt_in_place(self, encrypted: Tensor, nbytes: int) -> Tensor:
        """Return the first `nbytes` of the tensor, which then hold the plain text. A large model is not held twice."""
        memory = bytes_of(encrypted)
        scratch = memoryview(bytearray(min(nbytes, PIECE_BYTES)))  # the library refuses buffers that overlap
        for plain, sealed in _places(nbytes):
            piece = scratch[: plain.stop - plain.start]
            self._aead.decrypt_into(self._next_nonce(), memory[sealed], None, piece)
            memory[plain] = piece
        return encrypted[:nbytes]

    def _next_nonce(self) -> bytes:
        return next(self._pieces).to_bytes(12)


def _places(nbytes: int) -> list[tuple[slice, slice]]:
    """Return where each piece lies in the plain text, and where it lies with its tag in the encrypted one."""
    places = []
    for index, start in enumerate(range(0, nbytes, PIECE_BYTES)):
        end = min(start + PIECE_BYTES, nbytes)
        earlier_tags = index * TAG_BYTES
        places.append((slice(start, end), slice(start + earlier_tags, end + earlier_tags + TAG_BYTES)))
    return places
