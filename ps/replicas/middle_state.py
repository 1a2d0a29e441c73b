"""Makes one state of several servers' copies, of which f may be lies. Each number lies between honest servers'."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quorumsgd.messages import Tensors, copy_held_by


def middle_state(copies: Sequence[Tensors], f: int) -> Tensors | None:
    """Return the middle of 2f + 1 copies or more, or else one that f + 1 servers hold, or else None.

    The middle comes first, since a liar who echoes each server's own state would give every state its f + 1 holders.
    """
    alike = in_commonest_layout(copies)
    if len(alike) <= 2 * f:
        return copy_held_by(alike, f + 1)
    return {name: _middle([copy[name] for copy in alike], f) for name in alike[0]}


def _middle(tensors: Sequence[Tensor], f: int) -> Tensor:
    """Drop the f lowest and the f highest of each number, and go half way between the ends of the rest.

    From 3f + 1 servers on that halves the honest ones' spread, while a liar could keep two camps' medians apart.
    """
    first = tensors[0]
    if sum(first.equal(other) for other in tensors) >= len(tensors) - f:
        return first
    stacked = torch.stack(list(tensors))
    if not first.is_floating_point():
        return stacked.long().median(dim=0).values.to(first.dtype)
    low = stacked.kthvalue(f + 1, dim=0).values  # NaN counts as the highest
    high = stacked.kthvalue(len(tensors) - f, dim=0).values
    return torch.where(low == high, low, low / 2 + high / 2)


def in_commonest_layout(copies: Sequence[Tensors]) -> list[Tensors]:
    layouts = [{name: (tensor.shape, tensor.dtype) for name, tensor in copy.items()} for copy in copies]
    commonest = max(layouts, key=layouts.count, default=None)
    return [copy for copy, layout in zip(copies, layouts, strict=True) if layout == commonest]


def padded_like(state: Tensors, other: Tensors) -> Tensors:
    """An early state lacks what an optimizer or a rule makes in its first step, and zeros stand in for that."""
    fitting = {name: own for name, own in state.items() if name in other and own.shape == other[name].shape}
    return {name: fitting[name] if name in fitting else torch.zeros_like(like) for name, like in other.items()}
