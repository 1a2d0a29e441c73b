"""Reads the bytes of Flower's arrays in place. They may come from a liar, so nothing in them is evaluated."""

import math
import re
from typing import Any, Literal

import numpy as np
from flwr.app import Array
from numpy.typing import NDArray

from quorumsgd.errors import shown

NUMPY_STYPE = "numpy.ndarray"
LENGTH_BYTES = {b"\x93NUMPY\x01\x00": 2, b"\x93NUMPY\x02\x00": 4, b"\x93NUMPY\x03\x00": 4}  # by the format's magic
MAGIC_BYTES = 8
LONGEST_HEADER = 4096
HEADER = re.compile(
    rb"\{ *'descr': *'(?P<dtype>[<>|](?:f[248]|[iu][1248]|b1))', *'fortran_order': *(?P<fortran>True|False), *"
    rb"'shape': *\((?P<shape>[0-9, ]*)\)[, ]*\}\s*"
)


class Unreadable(Exception):
    """Says what is wrong with an array, in words that can follow its name."""


def view_of(array: Array, like: NDArray[Any] | None = None) -> NDArray[Any]:
    """Return the values without a copy. With `like`, they must have its shape and dtype."""
    if array.stype != NUMPY_STYPE:
        raise Unreadable(f"is serialized as {shown(array.stype)}, not as {NUMPY_STYPE}")
    header, offset = _header_of(array.data)
    dtype = np.dtype(header["dtype"].decode())
    shape = tuple(map(int, re.findall(rb"[0-9]+", header["shape"])))
    if like is not None and shape != like.shape:
        raise Unreadable(f"has shape {shown(shape)}, not {like.shape}")
    if like is not None and dtype.name != like.dtype.name:
        raise Unreadable(f"has dtype {dtype.name}, not {like.dtype.name}")
    found, wanted = len(array.data) - offset, math.prod(shape) * dtype.itemsize
    if found != wanted:
        raise Unreadable(f"has {found} bytes of values, not {wanted}")
    order: Literal["C", "F"] = "F" if header["fortran"] == b"True" else "C"
    return np.frombuffer(array.data, dtype, offset=offset).reshape(shape, order=order)


def _header_of(data: bytes) -> tuple[re.Match[bytes], int]:
    """Return the fields of an .npy header, and where the values begin."""
    length_bytes = LENGTH_BYTES.get(bytes(data[:MAGIC_BYTES]))
    if length_bytes is None:
        raise Unreadable("is not in numpy's format")
    start = MAGIC_BYTES + length_bytes
    length = int.from_bytes(data[MAGIC_BYTES:start], "little")
    header = HEADER.fullmatch(data, start, start + length) if length <= LONGEST_HEADER else None
    if header is None:
        raise Unreadable("has no header of a plain array of floats, integers or booleans")
    return header, start + length
