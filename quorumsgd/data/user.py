"""The user's own data: torch data sets, loaders or streams, read a batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

from quorumsgd.data.samples import IGNORED, Batch, Data, Indices, Samples, in_order
from quorumsgd.data.sources import Source, source_of
from quorumsgd.data.stream import Stream
from quorumsgd.data.user_fingerprint import BATCH, repeatable_sample, sampled_rows, whole_arrays
from quorumsgd.errors import InputError, QuorumError, cause
from quorumsgd.streams import user_stream

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
STREAM_HEAD = 256  # samples that stand for a stream when the model is tried
MOST_STREAMED_TESTS = 100_000


def as_data(loaded: Any, name: str, regression: bool) -> Data:
    """Take what a data plug-in without `rank` has returned."""
    training, testing = sources_of(loaded, name)
    if training is None:
        raise InputError(f"data {name} returned no training data. Return (train, test), or just train.")
    train = samples_of(training, STREAM_HEAD)
    test = train if testing is None else samples_of(testing, None)
    classes = None if regression else _class_count([train, test])
    data = Data(train, test, classes, has_test=testing is not None, batch=training.batch)
    if not training.is_stream:
        return data
    return replace(data, train=None, private=lambda rank: Stream(training, train, train.collated, True), is_stream=True)


def sources_of(loaded: Any, name: str) -> tuple[Source | None, Source | None]:
    pair = loaded if isinstance(loaded, tuple | list) and len(loaded) == 2 else (loaded, None)
    if len({part.shape[1:] for part in pair if isinstance(part, Tensor | np.ndarray)}) == 2:
        raise InputError(f"data {name} is two arrays, where (train, test) is due. Pass TensorDataset(inputs, targets).")
    train, test = (
        None if part is None else source_of(part, f"the {kind} data of {name}")
        for part, kind in zip(pair, ("training", "test"), strict=True)
    )
    return train, test


def samples_of(source: Source, head: int | None) -> "UserSamples":
    """Of a stream, keep the first `head` samples, or all."""
    if not source.is_stream:
        return UserSamples(source.items, source)
    with user_stream(0):
        items = list(islice(source.read(), head or MOST_STREAMED_TESTS + 1))
    if not 0 < len(items) <= MOST_STREAMED_TESTS:
        raise InputError(
            f"data: {source.description} must yield from 1 to {MOST_STREAMED_TESTS:,} samples, each time anew."
        )
    return UserSamples(items, source)


def _class_count(parts: "Sequence[UserSamples]") -> int | None:
    labelled = [labels for part in parts if (labels := class_labels(part)) is not None]
    return 1 + max(int(labels.max()) for labels in labelled) if labelled else None


def class_labels(samples: "UserSamples") -> Indices | None:
    labels = samples.labels if samples else None
    if labels is not None and len(wrong := np.flatnonzero((labels < 0) & (labels != IGNORED))):
        raise InputError(
            f"data: sample {wrong[0]} of {samples.description} has the label {labels[wrong[0]]}. "
            f"Number the classes from 0, with {IGNORED} for none, or return floats for regression."
        )
    return labels


class UserSamples(Samples):
    def __init__(self, dataset: Any, source: Source) -> None:
        self._dataset, self._collate, self.description = dataset, source.collate, source.description
        self._source = source

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        with user_stream(seed):
            return self.collated([self._item(int(index)) for index in indices])

    def collated(self, items: list[Any]) -> Batch:
        return self._split(self._stacked(items))

    def whole_batch(self, indices: Indices) -> Any:
        """Return what the collate function gives, with the inputs and the targets together."""
        with user_stream(0):
            return self._stacked([self._item(int(index)) for index in indices])

    def _stacked(self, items: list[Any]) -> Any:
        try:
            return self._collate(items)
        except Exception as error:
            raise InputError(
                f"data: samples of {self.description} cannot be stacked: {cause(error)}. "
                "Give them one shape, or give the data set a collate_fn."
            ) from error

    @cached_property
    def labels(self) -> Indices | None:
        first = self.batch(np.arange(count := min(len(self), 64))).targets
        if not isinstance(first, Tensor) or first.is_floating_point() or first.shape != (count,):
            return None
        labels = self._listed_labels(first)
        return torch.cat([batch.targets for batch in in_order(self)]).numpy() if labels is None else labels

    def content(self) -> Iterator[Any]:
        if self._source.is_stream:
            yield from repeatable_sample(self._start_of_stream, self.description)
        elif (arrays := whole_arrays(self._dataset)) is not None:
            yield from arrays
        else:
            yield b"" if self.labels is None else self.labels
            yield from repeatable_sample(self._sample, self.description)

    def _sample(self) -> Iterator[Batch]:
        return (self.batch(rows, seed) for seed, rows in enumerate(sampled_rows(len(self))))

    def _start_of_stream(self) -> list[Batch]:
        """Read it anew, which shows whether it repeats itself."""
        with user_stream(0):
            items = list(islice(self._source.read(), STREAM_HEAD))
            return [self.collated(items[start : start + BATCH]) for start in range(0, len(items), BATCH)]

    def _listed_labels(self, first: Tensor) -> Indices | None:
        """Take the labels from `targets`, as torchvision's data sets have it, which saves reading every sample."""
        listed = getattr(self._dataset, "targets", None)
        if not isinstance(listed, list | np.ndarray | Tensor) or getattr(self._dataset, "target_transform", None):
            return None
        labels = np.asarray(listed)
        agrees = labels.shape == (len(self),) and labels[: len(first)].tolist() == first.tolist()
        return labels.astype(np.int64) if agrees else None

    def _item(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except QuorumError:
            raise
        except Exception as error:
            raise InputError(f"data: sample {index} of {self.description} failed with {cause(error)}") from error

    def _split(self, collated: Any) -> Batch:
        inputs, targets = collated, None
        if isinstance(collated, Mapping):
            self.target_key = key = next((key for key in TARGET_KEYS if key in collated), None)
            inputs, targets = {name: value for name, value in collated.items() if name != key}, collated.get(key)
        elif isinstance(collated, list | tuple) and not isinstance(collated, PackedSequence):
            *arguments, targets = collated if len(collated) > 1 else (*collated, None)
            inputs = arguments[0] if len(arguments) == 1 else tuple(arguments)
        if targets is not None and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(targets)):
            raise InputError(
                f"data: a sample of {self.description} has no numeric target. "
                f"Return (input, target), or a dict with one of the keys {', '.join(TARGET_KEYS)}."
            )
        is_whole = isinstance(targets, Tensor) and not targets.is_floating_point() and not targets.is_complex()
        return Batch(inputs, targets.long() if is_whole else targets)  # type: ignore[union-attr]
