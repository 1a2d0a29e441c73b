"""The form of a batch of the user's own data, from which a server that has no samples makes some up."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from quorumsgd.data.samples import Batch
from quorumsgd.data.sources import Source
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.made_up import MADE_UP, made_up_inputs, made_up_targets
from quorumsgd.data.user import UserSamples

DESCRIBED, NOT_TENSORS = "batches of the form ", "batches that are not plain tensors"
_KINDS = {"fractions": np.float32, "whole numbers": np.int64, "bytes": np.uint8, "flags": np.bool_}


def form_of(samples: UserSamples) -> tuple[str, list[int]]:
    """Return how a batch nests its tensors, and the lengths of one sample in each of them."""
    rows, lengths = np.arange(2) % len(samples), list[int]()

    def outline(value: Any) -> Any:
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: outline(value[key]) for key in sorted(value)}
        if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
            return [outline(item) for item in value]
        if not _is_plain(value) or value.shape[:1] != rows.shape:
            raise TypeError
        lengths.extend(value.shape[1:])
        return f"{_kind(value)} in {value.ndim}D"

    batch = samples.whole_batch(rows)
    try:
        return DESCRIBED + json.dumps(outline(batch)), lengths
    except TypeError:
        return NOT_TENSORS, []


class MadeUpSamples(UserSamples):
    def __init__(self, agreement: Agreement) -> None:
        outline, self._agreement = json.loads(agreement.form.removeprefix(DESCRIBED)), agreement
        source = Source(
            range(MADE_UP), lambda items: _filled(outline, len(items), iter(agreement.shape)), "a made-up set"
        )
        super().__init__(source.items, source)

    def collated(self, items: list[Any]) -> Batch:
        inputs, targets = super().collated(items)
        if not isinstance(targets, Tensor):
            return Batch(inputs, targets)
        made_up = made_up_targets(targets.shape, self._agreement, not targets.is_floating_point())
        return Batch(inputs, torch.tensor(made_up))


def dimensions_in(form: str) -> int:
    """Return how many lengths belong to a form."""

    def count(outline: Any) -> int:
        if isinstance(outline, str):
            return _parsed(outline)[1]
        return sum(map(count, outline.values() if isinstance(outline, dict) else outline))

    return count(json.loads(form.removeprefix(DESCRIBED))) if form.startswith(DESCRIBED) else 0


def _filled(outline: Any, count: int, lengths: Iterator[int]) -> Any:
    if isinstance(outline, dict):
        return {key: _filled(item, count, lengths) for key, item in outline.items()}
    if isinstance(outline, list):
        return [_filled(item, count, lengths) for item in outline]
    kind, dimensions = _parsed(outline)
    return torch.from_numpy(made_up_inputs([count, *(next(lengths) for _ in range(dimensions))], _KINDS[kind]))


def _parsed(leaf: str) -> tuple[str, int]:
    kind, _, dimensions = leaf.rpartition(" in ")
    return kind, int(dimensions.removesuffix("D")) - 1


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_complex())


def _kind(tensor: Tensor) -> str:
    if tensor.is_floating_point():
        return "fractions"
    return {torch.uint8: "bytes", torch.bool: "flags"}.get(tensor.dtype, "whole numbers")
