"""What stands for the user's own data in its fingerprint: all of its arrays, or else a sample of what it yields."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from quorumsgd.data.fingerprint import Sketch, in_chunks
from quorumsgd.data.samples import Batch, Indices

log = logging.getLogger("quorumsgd")

BATCH, LEAST_SAMPLES, MOST_SAMPLES = 16, 64, 2048
MOST_NUMBERS = 1 << 22  # so that fewer are read of large samples


def whole_arrays(dataset: Any) -> Iterator[Any] | None:
    """Return all the content of a data set that is only arrays, in parts."""
    rows = np.arange(len(dataset))
    while type(dataset) is Subset:
        rows, dataset = np.asarray(dataset.indices, np.int64)[rows], dataset.dataset
    arrays = dataset.tensors if type(dataset) is TensorDataset else (dataset,)
    if not all(map(_is_array, arrays)):
        return None
    return (array[chunk] for array in arrays for chunk in in_chunks(rows, array[:1].nbytes))


def sampled_rows(count: int) -> list[Indices]:
    """Return batches of samples from all over a data set, the same each time."""
    chosen = np.random.default_rng(0).choice(count, min(count, MOST_SAMPLES), replace=False)
    return [chosen[start : start + BATCH] for start in range(0, len(chosen), BATCH)]


def repeatable_sample(read: Callable[[], Iterable[Batch]], description: str) -> list[bytes]:
    """Summarise the inputs and the targets. Leave out what a second reading changes, since it can prove nothing."""
    first, second = _summaries(read()), _summaries(read())
    if first != second:
        log.warning(
            f"{description} gives other samples each time under one seed, so a changed copy of it may go unnoticed. "
            "Draw from the global generator of torch, numpy or random."
        )
    return [one for one, other in zip(first, second, strict=True) if one == other]


def _summaries(batches: Iterable[Batch]) -> list[bytes]:
    inputs, targets = Sketch(), Sketch()
    for number, batch in enumerate(batches, 1):
        inputs.add(batch.inputs)
        targets.add(batch.targets)
        if number * BATCH >= LEAST_SAMPLES and inputs.numbers + targets.numbers >= MOST_NUMBERS:
            break
    return [inputs.summary(), targets.summary()]


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.is_nested and value.layout == torch.strided
    return isinstance(value, np.ndarray) and not value.dtype.hasobject
