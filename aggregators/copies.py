"""Merging several servers' copies of the same tensors, of which f may be Byzantine."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.rows import Rows

Tensors = Mapping[str, Tensor]


def merge_copies(copies: Sequence[Tensors], chain: Chain, f: int) -> dict[str, Tensor]:
    """Apply the rule to each tensor. The honest are a majority, so a copy of a rarer form is dropped, and lowers f."""
    usual = Counter(map(_form, copies)).most_common(1)[0][0]
    alike = [copy for copy in copies if _form(copy) == usual]
    f = max(0, f - (len(copies) - len(alike)))
    return {name: _merge([copy[name] for copy in alike], chain, f) for name in alike[0]}


def _form(copy: Tensors) -> frozenset[tuple[str, torch.Size, torch.dtype]]:
    return frozenset((name, tensor.shape, tensor.dtype) for name, tensor in copy.items())


def _merge(tensors: list[Tensor], chain: Chain, f: int) -> Tensor:
    first = tensors[0]
    if all(torch.equal(first, other) for other in tensors[1:]):
        return first
    matrix = torch.stack(tensors).reshape(len(tensors), -1)
    if not first.is_floating_point():
        return Rows.of(matrix.double()).median().to(first.dtype).view(first.shape)
    return chain(matrix, f, Context()).vector.view(first.shape)
