"""How far two results lie apart, in each tensor and each reported number."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quorumsgd.messages import ROW, Tensors
from quorumsgd.ps.verify.claim import Claim
from quorumsgd.task import Result

Lengths = dict[str, float]


def parts_of(result: Result, numbers: Sequence[str]) -> dict[str, Tensor]:
    """Return all that an audit compares. Each of the `numbers`, such as the loss, becomes a tensor of one element."""
    reported = {name: torch.tensor([result.values[name]], dtype=torch.float64) for name in numbers}
    return {**result.tensors, **reported}


def gaps_of(claim: Claim, other: Result, numbers: Sequence[str]) -> dict[str, Tensor]:
    """Return what must be added to another result to give the claimed one. Only the link knows that for a row."""
    claimed, gaps = parts_of(claim.result, numbers), {}
    for name, part in parts_of(other, numbers).items():
        gaps[name] = claim.gap(part) if name == ROW else claimed[name] - part
    return gaps


def differences(one: Tensors, other: Tensors) -> dict[str, Tensor]:
    return {name: one[name] - part for name, part in other.items()}


def lengths_of(parts: Tensors) -> Lengths:
    return {name: float(part.norm()) for name, part in parts.items()}


def scales_of(result: Result, numbers: Sequence[str]) -> Lengths:
    """Return what the tolerance is a share of. A loss may pass through 0, and its rounding error does not."""
    reported = {name: max(math.fabs(float(result.values[name] or 0)), 1.0) for name in numbers}
    return lengths_of(result.tensors) | reported


def first_nonzero(gaps: Tensors) -> str | None:
    return next((name for name, gap in gaps.items() if gap.any()), None)


def are_identical(one: Tensors, other: Tensors) -> bool:
    return all(torch.allclose(one[name], part, rtol=0, atol=0, equal_nan=True) for name, part in other.items())
