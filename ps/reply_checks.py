"""Checks of a worker's reply, made before any arithmetic."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from quorumsgd.aggregators.rows import LARGEST_SQUARABLE
from quorumsgd.config.schema import Config
from quorumsgd.config.target_scale import TargetScale
from quorumsgd.errors import shown
from quorumsgd.hardware.devices import all_finite
from quorumsgd.messages import ROW, Failure, Form, Message
from quorumsgd.ps.replies import Gathered

ABSURD = 1e18  # a larger loss is a lie, or the model has diverged


def absurd_loss(config: Config) -> float:
    """A loss is in the targets' units, and may go by their square."""
    scale = config.scale_targets
    return ABSURD * max(1, *scale.std) ** 2 if isinstance(scale, TargetScale) else ABSURD


def check_form(reply: Message, request: Message, form: Form, wire: torch.dtype, dtype: torch.dtype) -> Failure | None:
    """The row must have the dtype `wire`, and the tensors beside it `dtype`."""
    problem = _wrong_form(reply, request, form, wire, dtype)
    return Failure("rejected", problem, proven=True) if problem else None


def check_values(reply: Message, form: Form, absurd: float = ABSURD) -> Failure | None:
    """For a reply of the right form."""
    non_finite = [name for name, each in reply.tensors.items() if not all_finite(_inf_if_too_large(each))]
    return _judged(reply, form, non_finite, absurd)


def check_stored_values(
    replies: Mapping[int, Message], gathered: Gathered, absurd: float = ABSURD
) -> dict[int, Failure | None]:
    """The same for replies that are in their matrices. One pass, and one wait for a GPU, clears all sound ones."""
    form, totals = gathered.form, [_sums(matrix) for matrix in gathered.matrices.values()]
    is_sound = sum(totals[1:], totals[0]).isfinite().tolist() if totals else None
    return {
        rank: _judged(reply, form, [], absurd)
        if not is_sound or is_sound[gathered.place_of(rank)]
        else check_values(reply, form, absurd)
        for rank, reply in replies.items()
    }


def _sums(matrix: Tensor) -> Tensor:
    """Each is not finite if its row is unusable."""
    if matrix.dtype != torch.float64:
        return matrix.sum(dim=1)
    sums: Tensor = torch.linalg.vector_norm(matrix, dim=1)
    return sums.where(sums < LARGEST_SQUARABLE, math.inf)


def _judged(reply: Message, form: Form, non_finite: list[str], absurd: float) -> Failure | None:
    """An overflow proves nothing against its sender, since one bad batch gives an honest worker a NaN."""
    if problem := _out_of_range(reply, non_finite, absurd):
        return Failure("rejected", problem, overflow=True)
    if problem := form.flaw(reply):
        return Failure("rejected", problem, proven=True)
    return None


def _inf_if_too_large(tensor: Tensor) -> Tensor:
    """A rule would drop a row that it cannot square, and lower f unseen. Only float64 has such numbers."""
    if tensor.dtype != torch.float64 or not tensor.numel():
        return tensor
    bounds = torch.stack(tensor.aminmax())
    return bounds.where(bounds.abs() < LARGEST_SQUARABLE, math.inf)


def _wrong_form(reply: Message, request: Message, form: Form, wire: torch.dtype, beside: torch.dtype) -> str | None:
    if reply.op != request.op:
        return f"it answers {shown(reply.op)}, not {request.op!r}"
    if reply.step != request.step:
        return f"wrong step: it is for step {reply.step}, not {request.step}"
    if reply.tensors.keys() != (lengths := form.lengths).keys():
        return f"it holds the tensors {shown(sorted(reply.tensors))}, not {sorted(lengths)}"
    for name, length in lengths.items():
        tensor, dtype = reply.tensors[name], wire if name == ROW else beside
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"wrong layout: {name} is not dense"
        if tensor.shape != (length,):
            return f"wrong shape: {name} has {tuple(tensor.shape)}, not ({length},)"
        if tensor.dtype != dtype:
            return f"wrong dtype: {name} has {tensor.dtype}, not {dtype}"
    for name in (*form.numbers, "seconds"):
        if type(reply.values.get(name)) not in (int, float):
            return f"its {name} is {shown(reply.values.get(name))}, not a number"
    return None


def _out_of_range(reply: Message, non_finite: list[str], absurd: float) -> str | None:
    if non_finite:
        return f"non-finite values: {non_finite[0]} holds NaN, Inf or a number too large to square"
    for name, value in reply.values.items():
        if isinstance(value, int | float) and (
            math.isnan(value) or abs(value) > (absurd if name == "loss" else ABSURD)
        ):
            return f"absurd {name}: {value:.3g}"
    return None
