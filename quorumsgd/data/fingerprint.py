"""Fingerprints, by which two hosts, or a run and its resume, can tell that their data differs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

FROZEN, UNSAVED = "the set of frozen weights", "the set of buffers outside the state_dict"  # as errors name them
BYTES_AT_ONCE = 1 << 24
RESOLUTION = 4096  # of a sketch, relative to its length; rounding errors are a thousand times smaller


def fingerprint(count: int, parts: Iterable[NDArray[Any] | Tensor | bytes]) -> str:
    hasher = blake3()
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else _bytes_of(part))
    return f"{count} samples with the hash {hasher.hexdigest()[:16]}"


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    hasher = blake3()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(_bytes_of(tensor))
    return f"{sum(tensor.numel() for tensor in tensors.values()):,} numbers with the hash {hasher.hexdigest()[:12]}"


def in_chunks(rows: NDArray[np.int64], row_bytes: int) -> Iterator[NDArray[np.int64]]:
    size = max(1, BYTES_AT_ONCE // max(1, row_bytes))
    for start in range(0, len(rows), size):
        yield rows[start : start + size]


def _bytes_of(array: NDArray[Any] | Tensor) -> Any:
    if isinstance(array, Tensor):
        return array.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Sketch:
    """A summary of what the user's code has computed. Floats count roughly, since another CPU may round otherwise."""

    def __init__(self) -> None:
        self.numbers = 0
        self._exact, self._rng = blake3(), np.random.default_rng(0)
        self._projections, self._squares = np.zeros(2), 0.0

    def add(self, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._add_tensor(torch.from_numpy(value.astype(np.float64)))
        elif isinstance(value, Tensor):
            self._add_tensor(value.detach().cpu().to_dense())
        elif isinstance(value, str | bytes | int):
            self._exact.update(repr(value).encode())
        elif isinstance(value, float):
            self._add_tensor(torch.tensor(value))
        elif isinstance(value, Mapping):
            self.add([value[key] for key in sorted(value, key=str)])
        elif isinstance(value, list | tuple):
            for item in value:
                self.add(item)
        elif hasattr(value, "to_dict"):  # such as a batch of graphs
            self.add(value.to_dict())

    def summary(self) -> bytes:
        length = self._squares**0.5
        directions = np.rint(RESOLUTION * self._projections / (length or 1)).astype(int)
        return f"{self._exact.hexdigest()} {length:.3g} {directions.tolist()}".encode()

    def _add_tensor(self, tensor: Tensor) -> None:
        self.numbers += tensor.numel()
        self._exact.update(repr(tuple(tensor.shape)).encode())
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if not tensor.is_floating_point():
            self._exact.update(_bytes_of(tensor))
            return
        values = tensor.double().flatten().nan_to_num(0).asinh().numpy()  # so that a large column hides no other
        weights = self._rng.random((len(self._projections), len(values)), np.float32) - 0.5
        self._projections += (weights * values).sum(axis=1)
        self._squares += float(np.square(values).sum())
