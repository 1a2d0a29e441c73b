"""Which of a model's buffers travel between the server and the workers."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from quorumsgd.compute.learner import Learner, checksum
from quorumsgd.errors import InputError

LARGEST_UNSEEN = 1 << 16  # numbers in a buffer that travels though it was not seen to change; masks are larger


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in model.named_buffers()}


def with_buffers(learner: Learner, first: Mapping[str, Tensor], last: Mapping[str, Tensor], name: str) -> Learner:
    """`first` has the buffers after one training pass, and `last` after several.

    Every buffer that the model saves is its state, whether or not a trial has touched it. One that it does not save
    is a cache and stays local, unless the first pass has changed its values.
    """
    initial, saved = dict(learner.model.named_buffers()), learner.model.state_dict().keys()
    for buffer in saved & last.keys() & initial.keys():
        if last[buffer].shape != initial[buffer].shape:
            raise InputError(
                f"model {name} changes the shape of its buffer {buffer}. "
                "Give it a fixed one, or register a cache with persistent=False."
            )
    steady = [each for each in initial if all(_has_shape_of(seen.get(each), initial[each]) for seen in (first, last))]
    statistics = [each for each in steady if not _are_equal(first[each], initial[each])]
    travelling = [
        each
        for each in steady
        if each in statistics
        or each in saved
        and can_travel(initial[each], learner.dtype)
        and (initial[each].numel() <= LARGEST_UNSEEN or not _are_equal(last[each], initial[each]))
    ]
    constants = {each: checksum(initial[each]) for each in steady if each in saved and each not in travelling}
    return replace(learner, buffer_names=tuple(travelling), statistics=tuple(statistics), constants=constants)


def _has_shape_of(tensor: Tensor | None, other: Tensor) -> bool:
    return tensor is not None and tensor.shape == other.shape


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return bool(one.to_dense().eq(other.to_dense()).logical_or(other.to_dense().isnan()).all())


def can_travel(buffer: Tensor, dtype: torch.dtype) -> bool:
    """Whether a reply can carry it exactly."""
    if buffer.layout != torch.strided or buffer.is_complex() or not buffer.numel() or 0 in buffer.stride():
        return False
    return bool(buffer.isfinite().all()) and buffer.to(dtype).to(buffer.dtype).equal(buffer)
