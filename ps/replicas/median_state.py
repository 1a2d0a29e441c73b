"""Makes one state of several servers' copies, of which f may be lies. Each number lies between honest servers'."""

from collections.abc import Sequence

import torch

from quorumsgd.aggregators.chain import Chain, TooManyUnusable
from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.config.plugin import Plugin
from quorumsgd.messages import Tensors, copy_held_by


def median_state(copies: Sequence[Tensors], f: int) -> Tensors | None:
    """Return the median of 2f + 1 copies or more, or else one that f + 1 servers hold, or else None.

    The median comes first, since a liar who echoes each server's own state would give every state its f + 1 holders.
    """
    alike = in_commonest_layout(copies)
    if len(alike) <= 2 * f:
        return copy_held_by(alike, f + 1)
    try:
        median = merge_copies(alike, Chain.build([Plugin("median")], f), f)
    except TooManyUnusable:  # even the honest have overflowed
        return copy_held_by(alike, f + 1)
    return {name: tensor.to(alike[0][name].dtype) for name, tensor in median.items()}


def in_commonest_layout(copies: Sequence[Tensors]) -> list[Tensors]:
    layouts = [{name: (tensor.shape, tensor.dtype) for name, tensor in copy.items()} for copy in copies]
    commonest = max(layouts, key=layouts.count, default=None)
    return [copy for copy, layout in zip(copies, layouts, strict=True) if layout == commonest]


def padded_like(state: Tensors, other: Tensors) -> Tensors:
    """An early state lacks what an optimizer or a rule makes in its first step, and zeros stand in for that."""
    fitting = {name: own for name, own in state.items() if name in other and own.shape == other[name].shape}
    return {name: fitting[name] if name in fitting else torch.zeros_like(like) for name, like in other.items()}
