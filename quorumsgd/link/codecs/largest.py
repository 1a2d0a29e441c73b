"""Finds the largest differences of two vectors. A sample makes that quicker on a CPU, and never changes the answer."""

import math

import numpy as np
import torch
from torch import Tensor

from quorumsgd.link.codecs import programs
from quorumsgd.link.codecs.blockwise import BLOCK
from quorumsgd.link.codecs.compiled import run_program, suit_a_program

MARGIN = 4  # standard deviations of a sample's count, so that a shortlist is hardly ever too short


def largest_differences(vector: Tensor, estimate: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return their ascending indices and their values. NaN counts as infinite."""
    if suit_a_program(vector, estimate) and vector.shape == estimate.shape:
        indices, values = _shortlist(vector, estimate, count)
        if len(indices) >= count:
            chosen = _places_of_largest(values, count)
            return indices[chosen], values[chosen]
    difference = vector - estimate
    chosen = _places_of_largest(difference, count)
    return chosen, difference[chosen]


def _shortlist(vector: Tensor, estimate: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return indices and differences. If they are at least `count`, the largest are among them."""
    bound_bits = int(_likely_bound(vector, estimate, count).view(torch.int32))
    # There is room for all, but only the pages that are written take memory.
    indices, values = torch.empty_like(vector, dtype=torch.int64), torch.empty_like(vector)
    blocks, listed = len(vector) // BLOCK, indices.new_zeros(())
    run_program(programs.shortlist, [blocks, vector, estimate, bound_bits, count, indices, values, listed])

    rest = torch.arange(blocks * BLOCK, len(vector), device="cpu")
    differences = vector[rest] - estimate[rest]
    reaches_bound = _sizes(differences).view(torch.int32) >= bound_bits
    return torch.cat([indices[:listed], rest[reaches_bound]]), torch.cat([values[:listed], differences[reaches_bound]])


def _likely_bound(vector: Tensor, estimate: Tensor, count: int) -> Tensor:
    """Return a size that a few more than `count` differences should reach."""
    stride = math.isqrt(count) | 1  # odd, since most layers' widths are even and it should meet all their columns
    sample = _sizes(vector[::stride] - estimate[::stride])
    expected = count / stride
    rank = math.ceil(expected + MARGIN * math.sqrt(expected))
    return _kth_largest(sample, min(rank, len(sample)))


def _places_of_largest(numbers: Tensor, count: int) -> Tensor:
    """The first of the ties are chosen. Torch's own choice among them depends on the hardware."""
    sizes = _sizes(numbers)
    threshold = _kth_largest(sizes, count)
    candidates = (sizes >= threshold).nonzero().flatten()
    if len(candidates) == count:
        return candidates
    is_tied = sizes[candidates] == threshold
    room_for_ties = count - (~is_tied).sum()
    return candidates[~is_tied | (is_tied.cumsum(dim=0) <= room_for_ties)]


def _sizes(numbers: Tensor) -> Tensor:
    return numbers.abs().nan_to_num_(torch.inf, torch.inf)


def _kth_largest(sizes: Tensor, k: int) -> Tensor:
    if sizes.is_cpu and sizes.dtype in (torch.float32, torch.float64):  # numpy selects many times as fast
        return torch.as_tensor(np.partition(sizes.numpy(force=True), -k)[-k], device="cpu")
    return sizes.topk(k, sorted=False).values.min()
