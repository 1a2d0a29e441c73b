"""What every data set is turned into: numbered samples that can be fetched as a batch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quorumsgd.data.class_prior import ClassPrior
from quorumsgd.data.fingerprint import fingerprint, in_chunks
from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.survey.agreement import AGREEMENT, Agreement
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import move, torch_threads

Indices = NDArray[np.int64]
Moments = dict[str, list[float]]  # `mean` and `std`
IGNORED = -100  # the label that torch's losses skip
NO_CENTRAL_TEST = "none at the server"  # in place of its fingerprint


class Batch(NamedTuple):
    inputs: Any  # a tensor, a tuple of the model's arguments, or a mapping of its keyword arguments
    targets: Any  # a tensor; the user's own data may have several, or None

    @property
    def size(self) -> int:
        tensors = (leaf for leaf in tree_leaves((self.targets, self.inputs)) if isinstance(leaf, Tensor) and leaf.ndim)
        return len(next(tensors, [0]))


class Samples(ABC):
    target_key: str | None = None  # under which a sample that is a mapping holds its target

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
    def content(self) -> Iterable[NDArray[Any] | Tensor | bytes]:
        """Return what the fingerprint covers, in parts."""

    def digest(self) -> str:
        """Return a fingerprint by which two hosts can tell that their copies differ."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        with torch_threads(1):  # this process may have yet to fork
            return fingerprint(len(self), self.content())


@dataclass(frozen=True)
class Pixels:
    """How stored pixels, from 0 to `full`, become a model's input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    full: float = 255
    pad: int = 0  # training images are cropped at random after this much black padding
    flip: bool = False  # and mirrored at random

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = (move(statistic, images.device) for statistic in self._per_channel)
        return images.to(torch.float32, copy=True).div_(self.full).sub_(mean).div_(std)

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


class Divisible(Samples):
    def some(self, rows: Indices) -> Self:
        """Return these samples as a set of their own. Each subclass narrows what it holds."""
        chosen = copy.copy(self)
        vars(chosen).pop("_digest", None)
        return chosen


class Labelled(Divisible):
    """Samples whose targets are all at hand."""

    def __init__(self, targets: NDArray[Any]) -> None:
        self.targets: NDArray[Any] = targets.astype(np.float32 if targets.dtype.kind == "f" else np.int64)

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def stored(self, indices: Indices) -> Tensor:
        """Return a copy of the inputs, before any augmentation and normalisation."""

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen.targets = self.targets[rows]
        return chosen

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        return Batch(self.stored(indices), torch.from_numpy(self.targets[indices]))

    @property
    def labels(self) -> Indices | None:
        return self.targets if self.targets.dtype.kind == "i" and self.targets.ndim == 1 else None

    def content(self) -> Iterator[NDArray[Any] | Tensor | bytes]:
        yield self.targets
        rows = np.arange(len(self))
        yield from map(self.stored, in_chunks(rows, self.stored(rows[:1]).nbytes))


class ArraySamples(Labelled):
    """Some rows of an array, or all. The array may be mapped from a file."""

    def __init__(self, inputs: NDArray[Any], targets: NDArray[Any], rows: Indices | None = None) -> None:
        super().__init__(targets if rows is None else targets[rows])
        self._inputs, self._rows = inputs, rows

    def stored(self, indices: Indices) -> Tensor:
        rows = indices if self._rows is None else self._rows[indices]
        inputs = np.asarray(self._inputs)  # a `memmap` would run Python code for each result
        # `take` is twice as fast, but would first copy an array that is not contiguous.
        is_contiguous = inputs.flags.c_contiguous and inputs.flags.aligned
        chosen = inputs.take(rows, axis=0) if is_contiguous else inputs[rows]
        return torch.from_numpy(np.ascontiguousarray(chosen, chosen.dtype.newbyteorder("=")))

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen._rows = rows if self._rows is None else self._rows[rows]
        return chosen


class Images(Labelled):
    """Images that stay bytes until they are in a batch."""

    def __init__(self, source: Labelled, pixels: Pixels, augment: bool = False) -> None:
        super().__init__(source.targets)
        self.source, self.pixels, self.augment = source, pixels, augment

    def stored(self, indices: Indices) -> Tensor:
        return self.source.stored(indices)

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen.source = self.source.some(rows)
        return chosen

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        images, targets = self.source.batch(indices)
        return Batch(self.pixels.normalise(self.pixels.augment(images, seed) if self.augment else images), targets)

    def content(self) -> Iterator[NDArray[Any] | Tensor | bytes]:
        return self.source.content()


def in_order(samples: Samples, indices: Indices | None = None, size: int = 256) -> Iterator[Batch]:
    """Yield these samples, or all, in batches for an evaluation."""
    indices = np.arange(len(samples)) if indices is None else indices
    for start in range(0, len(indices), size):
        yield samples.batch(indices[start : start + size])


def all_targets(samples: Samples, indices: Indices | None = None) -> Tensor | None:
    """Return the targets of these samples, or of all, if they make one tensor."""
    if isinstance(samples, Labelled):
        return torch.from_numpy(samples.targets if indices is None else samples.targets[indices])
    parts = [batch.targets for batch in in_order(samples, indices, 32)]
    if not all(isinstance(part, Tensor) and part.ndim and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return None
    return torch.cat(parts)


def is_plain(samples: Samples) -> bool:
    """Whether a batch of them is two tensors that do not depend on the seed."""
    if isinstance(samples, Images):
        return is_plain(samples.source) and not samples.augment
    return type(samples) is ArraySamples


def unaugmented(samples: Samples) -> Samples:
    return Images(samples.source, samples.pixels) if isinstance(samples, Images) else samples


def check_labels(labels: NDArray[Any], classes: int, source: object) -> None:
    wrong = np.argwhere((labels < 0) & (labels != IGNORED) | (labels >= classes))
    if len(wrong):
        raise InputError(
            f"data: sample {wrong[0, 0]} of {source} has the label {labels[tuple(wrong[0])]}, "
            f"and labels run from 0 to {classes - 1}. Mend or remove it."
        )


@dataclass(frozen=True)
class Data:
    train: Samples | None  # None where each worker has its own
    test: Samples
    classes: int | None  # None for regression
    private: Callable[[int], Samples] | None = None  # loads a worker's own training data, by rank
    notes: Mapping[str, Any] = field(default_factory=dict)  # what a user of the model must know, such as class names
    test_digest: str | None = None  # of the server's test data, where other samples stand in for it
    has_test: bool = True  # if not, `test` is training data or made up, and serves only to try the model
    is_causal: bool = False  # whether the targets are the inputs' next tokens
    is_stream: bool = False  # then `private` gives a `Stream`
    batch: int | None = None  # the size that the user's DataLoader has
    target_moments: Moments | None = None  # in a regression
    own_test: Callable[[int], Samples] | None = None  # loads a site's own test samples, by rank
    class_prior: ClassPrior | None = None  # toward which the guarded model's workers draw their batches
    agreement: Agreement | None = None  # of the sites, where the data is private
    pretrained: Pretrained | None = None  # the facts of the model that it was read for

    def trial_batch(self, size: int) -> Batch:
        return self.test.batch(np.arange(size) % len(self.test))

    def fingerprints(self) -> dict[str, str]:
        train = self.private(0) if self.is_stream and self.private is not None else self.train
        training = "each worker's own" if train is None else train.digest()
        facts = {"training data": training, "test data": self.description()["digest"]}
        if self.agreement is None or self.agreement.sites is None:
            return facts
        return facts | {AGREEMENT: self.agreement.digest()}

    def class_name(self, number: int) -> Any:
        names = self.notes.get("classes") or ()
        return names[number] if number < len(names) else number

    def description(self) -> dict[str, Any]:
        """Return what a checkpoint records of it."""
        moments = {} if self.target_moments is None else {"target_moments": self.target_moments}
        digest = self.test_digest or self.test.digest()
        return {"classes": self.classes, "notes": dict(self.notes), "digest": digest, **moments}

    @property
    def pixels(self) -> Pixels | None:
        return self.test.pixels if isinstance(self.test, Images) else None

    @cached_property
    def black_and_white(self) -> tuple[Tensor, Tensor]:
        """Their values after normalisation; where that is unknown, the extremes of some test images."""
        if self.pixels is not None:
            black = torch.zeros(len(self.pixels.mean), 1, 1)
            return self.pixels.normalise(black), self.pixels.normalise(black + self.pixels.full)
        images = self.test.batch(np.arange(min(256, len(self.test)))).inputs
        return images.amin(dim=(0, 2, 3)).view(-1, 1, 1), images.amax(dim=(0, 2, 3)).view(-1, 1, 1)

    def preprocessing(self) -> dict[str, Any]:
        """Describe how a stored sample becomes the model's input."""
        pixels = self.pixels
        scaling = {"divide_by": pixels.full, "mean": pixels.mean, "std": pixels.std} if pixels else {}
        return {**scaling, **self.notes}

    def as_images(self, pixels: Pixels, augment: bool = False) -> "Data":
        def wrap(samples: Samples, augment: bool) -> Images:
            assert isinstance(samples, Labelled)
            return Images(samples, pixels, augment)

        load, load_test = self.private, self.own_test
        return replace(
            self,
            train=None if self.train is None else wrap(self.train, augment),
            test=wrap(self.test, False),
            private=None if load is None else lambda rank: wrap(load(rank), augment),
            own_test=None if load_test is None else lambda rank: wrap(load_test(rank), False),
        )
