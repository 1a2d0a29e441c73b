"""A message as a stream of bounded pieces. Its head tells the size of the rest, so that too much is never stored."""

import ctypes
import json
import math
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quorumsgd.messages import DTYPES, MOST_DIMENSIONS, MOST_TENSORS, Message
from quorumsgd.transport.frames import (
    MOST_HEADER_BYTES,
    Frame,
    Refused,
    decode,
    encode,
    parse_json,
)

PIECE_BYTES = 1 << 20
# The lengths of the header and of the outline, and the limit on a reply. A body of at most one piece follows at once.
_HEAD = struct.Struct(">IIQI")
MOST_PIECE_BYTES = _HEAD.size + MOST_HEADER_BYTES + PIECE_BYTES
MOST_EXTENT = 1 << 48  # of a shape, even an empty one


class Limit(NamedTuple):
    """The most that a message may hold."""

    nbytes: int
    tensors: int = MOST_TENSORS

    def admits(self, nbytes: int, tensors: int) -> bool:
        return nbytes <= self.nbytes and tensors <= self.tensors

    def check(self, nbytes: int, tensors: int) -> None:
        if not self.admits(nbytes, tensors):
            due = f"at most {self.nbytes:,} in {self.tensors:,} are due"
            raise Refused(
                f"oversized, or of the wrong shape or dtype: {nbytes:,} bytes in {tensors:,} tensors, where {due}"
            )


NO_TENSORS = Limit(0, 0)
ReplyLimit = Callable[[Message], Limit]  # by the request
Allocate = Callable[..., Tensor]  # is called as `torch.empty` is


class Garbled(Refused):
    """Where the next message begins is unknown, so the stream is of no more use."""


class CutShort(Exception):
    """The stream has ended within a message, as when its sender dies."""


class SpareMemory:
    """Gives a large tensor the memory of the last one that was freed, since clearing new pages costs several copies."""

    def __init__(self) -> None:
        self._spare: deque[Tensor] = deque(maxlen=1)  # any thread may add to it, and only the receiver's takes

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> Tensor:
        nbytes = dtype.itemsize * math.prod(shape)
        if nbytes <= PIECE_BYTES:
            return torch.empty(shape, dtype=dtype)
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.nbytes != nbytes:
            memory = torch.empty(nbytes, dtype=torch.uint8)
        lent = bytes_of(memory).obj
        weakref.finalize(lent, self._spare.append, memory)  # once the tensor and all its views are gone
        return torch.frombuffer(lent, dtype=dtype).view(shape)


def cut(message: Message, limit: Limit | None = None, reply_limit: Limit = NO_TENSORS) -> Iterator[bytes]:
    """Of a message beyond the receiver's `limit`, only the head goes: it is enough to have it refused."""
    header, tensors = encode(message)
    outline, nbytes = json.dumps(outline_of(tensors)).encode(), sum(tensor.nbytes for tensor in tensors)
    head = _HEAD.pack(len(header), len(outline), *reply_limit) + header + outline
    if limit is not None and not limit.admits(nbytes, len(tensors)):
        yield head
    elif nbytes <= PIECE_BYTES:
        yield b"".join([head, *map(bytes_of, tensors)])
    else:
        yield head
        yield from map(bytes, _slots(tensors))


def join(first: bytes, rest: Iterator[bytes], limit: Limit, empty: Allocate = torch.empty) -> tuple[Message, Limit]:
    """Return the message that begins with a piece, and the limit that its sender sets on a reply."""
    if len(first) < _HEAD.size:
        raise Garbled("it does not speak this protocol")
    header_bytes, outline_bytes, *reply_limit = _HEAD.unpack_from(first)
    outline_at = _HEAD.size + header_bytes
    body_at = outline_at + outline_bytes
    if body_at > min(len(first), _HEAD.size + MOST_HEADER_BYTES):
        raise Garbled("it does not speak this protocol, or its header is oversized")
    try:
        outline = parse_json(first[outline_at:body_at])
    except Refused as refusal:
        raise Garbled(str(refusal)) from None
    tensors = empty_tensors(outline, limit, empty)
    nbytes, inline = sum(tensor.nbytes for tensor in tensors), memoryview(first)[body_at:]
    if len(inline) != (nbytes if nbytes <= PIECE_BYTES else 0):
        raise Garbled("its tensors have another size than it has announced")
    for slot in _slots(tensors):
        piece = inline[: len(slot)] if inline else next(rest, None)
        inline = inline[len(slot) :]
        if piece is None:
            raise CutShort
        if len(piece) != len(slot):
            raise Garbled(f"a piece has {len(piece):,} bytes, not {len(slot):,}")
        slot[:] = piece
    return decode(Frame(first[_HEAD.size : outline_at], tensors)), Limit(*reply_limit)


def outline_of(tensors: Sequence[Tensor]) -> list[list[int]]:
    """For each tensor, the number of its dtype and then its shape. One that no message may hold has no number."""
    return [[DTYPES.index(tensor.dtype) if tensor.dtype in DTYPES else -1, *tensor.shape] for tensor in tensors]


def is_outline(outline: Any) -> bool:
    return isinstance(outline, list) and all(map(_is_outline_of_one, outline))


def empty_tensors(outline: Any, limit: Limit, empty: Allocate = torch.empty) -> list[Tensor]:
    if not is_outline(outline):
        raise Garbled("a tensor has the wrong layout or dtype")
    limit.check(sum(DTYPES[dtype].itemsize * math.prod(shape) for dtype, *shape in outline), len(outline))
    return [empty(shape, dtype=DTYPES[dtype]) for dtype, *shape in outline]


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous tensor on the CPU."""
    if not tensor.numel():
        return memoryview(bytearray())
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())  # several times as fast as torch's views
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def _slots(tensors: Sequence[Tensor]) -> Iterator[memoryview]:
    for memory in map(bytes_of, tensors):
        for start in range(0, len(memory), PIECE_BYTES):
            yield memory[start : start + PIECE_BYTES]


def _is_outline_of_one(entry: Any) -> bool:
    return (
        isinstance(entry, list)
        and 1 <= len(entry) <= 1 + MOST_DIMENSIONS
        and all(type(number) is int and number >= 0 for number in entry)
        and entry[0] < len(DTYPES)
        and math.prod(max(length, 1) for length in entry[1:]) <= MOST_EXTENT
    )
