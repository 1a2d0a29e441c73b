"""What every data set is turned into: numbered samples that can be fetched as a batch."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class Batch(NamedTuple):
    inputs: Any  # a tensor, a tuple of the model's arguments, or a mapping of its keyword arguments
    targets: Tensor


class Samples(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        """Return these samples. Any augmentation depends on the seed alone."""

    @property
    @abstractmethod
    def labels(self) -> Indices | None:
        """Each sample's class, or None if the targets are not classes."""

    @abstractmethod
    def digest(self) -> str:
        """Return a fingerprint by which two hosts can tell that their copies differ."""


@dataclass(frozen=True)
class Pixels:
    """How stored pixels, from 0 to `full`, become a model's input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    full: float = 255
    pad: int = 0  # training images are cropped at random after this much black padding
    flip: bool = False  # and mirrored at random

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = self._per_channel
        return (images.float() / self.full - mean) / std

    def shade(self, brightness: float) -> Tensor:
        """Return what black (0) or white (1) becomes in each channel, with shape (channels, 1, 1)."""
        return self.normalise(torch.tensor(brightness * self.full))

    def augment(self, images: Tensor, seed: int) -> Tensor:
        if not self.pad and not self.flip:
            return images
        rng, (count, _, height, width) = np.random.default_rng(seed), images.shape
        corners = rng.integers(0, 2 * self.pad + 1, (count, 2))
        mirrored = self.flip & (rng.random(count) < 0.5)
        padded = torch.nn.functional.pad(images, [self.pad] * 4)
        crops = [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
        return torch.stack([crop.flip(-1) if mirror else crop for crop, mirror in zip(crops, mirrored, strict=True)])

    @cached_property
    def _per_channel(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.mean).view(-1, 1, 1), torch.tensor(self.std).view(-1, 1, 1)


class ArraySamples(Samples):
    """Samples in an array, which may be mapped from a file. Images stay bytes until they are in a batch."""

    def __init__(
        self, inputs: NDArray[Any], targets: NDArray[Any], pixels: Pixels | None = None, augment: bool = False
    ) -> None:
        self.inputs, self.pixels, self._augment = inputs, pixels, augment
        self.targets: NDArray[Any] = targets.astype(np.float32 if targets.dtype.kind == "f" else np.int64)

    def __len__(self) -> int:
        return len(self.targets)

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        inputs = torch.from_numpy(np.ascontiguousarray(self.inputs[indices], self.inputs.dtype.newbyteorder("=")))
        if self.pixels is not None:
            inputs = self.pixels.normalise(self.pixels.augment(inputs, seed) if self._augment else inputs)
        return Batch(inputs, torch.from_numpy(self.targets[indices]))

    @property
    def labels(self) -> Indices | None:
        return self.targets if self.targets.dtype.kind == "i" and self.targets.ndim == 1 else None

    def digest(self) -> str:
        some = np.ascontiguousarray(self.inputs[:: max(1, len(self) // 64)])
        return fingerprint(len(self), self.targets.tobytes() + some.tobytes())


def in_order(samples: Samples, size: int = 256) -> Iterator[Batch]:
    for start in range(0, len(samples), size):
        yield samples.batch(np.arange(start, min(start + size, len(samples))))


def fingerprint(count: int, content: bytes) -> str:
    return f"{count} samples, {hashlib.sha256(content).hexdigest()[:12]}"


@dataclass(frozen=True)
class Data:
    train: Samples | None  # None where each worker has its own
    test: Samples
    classes: int | None  # None for regression
    pixels: Pixels | None = None  # None unless the inputs are images whose normalisation is known
    private: Callable[[int], Samples] | None = None  # loads a worker's own training data, by rank
