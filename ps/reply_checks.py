"""Checks of a worker's reply, made before any arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.aggregators.rows import LARGEST_SQUARABLE
from quorumsgd.config.values import TargetScale
from quorumsgd.errors import shown
from quorumsgd.hardware.devices import all_finite
from quorumsgd.messages import ROW, Failure
from quorumsgd.ps.replies import Gathered
from quorumsgd.task import Form, Result

ABSURD = 1e18  # a larger loss is a lie, or the model has diverged


def absurd_loss(scale: object) -> float:
    """A loss is in the targets' units, and may go by their square."""
    return ABSURD * max(1, *scale.std) ** 2 if isinstance(scale, TargetScale) else ABSURD


@dataclass(frozen=True)
class ResultChecks:
    row_dtype: torch.dtype
    dtype: torch.dtype  # of the tensors beside the row
    absurd_loss: float = ABSURD

    def in_form(self, result: Result | Failure, form: Form) -> Result | Failure:
        problem = isinstance(result, Result) and self._wrong_form(result, form)
        return Failure("rejected", problem, proven=True) if problem else result

    def admit(self, rank: int, result: Result, gathered: Gathered) -> None:
        """Store a result of the right form, unless its values are unusable."""
        if self._judge(rank, result, gathered, non_finite(result)):
            gathered.store({rank: result})

    def admit_together(self, results: Mapping[int, Result], gathered: Gathered) -> None:
        """The same for many. One pass over the matrices, and one wait for a GPU, clears all sound ones."""
        if not results:
            return
        gathered.store(results)
        totals = [_sums(matrix) for matrix in gathered.matrices.values()]
        is_finite = sum(totals[1:], totals[0]).isfinite().tolist() if totals else None
        for rank, result in results.items():
            is_cleared = is_finite is None or is_finite[gathered.place_of(rank)]
            self._judge(rank, result, gathered, None if is_cleared else non_finite(result))

    def _judge(self, rank: int, result: Result, gathered: Gathered, overflow: str | None) -> bool:
        """An overflow proves nothing against its sender, since one bad batch gives an honest worker a NaN."""
        if problem := overflow or self._absurd_value(result):
            gathered.failures[rank] = Failure("rejected", problem, overflow=True)
        elif problem := gathered.form.flaw(result):
            gathered.failures[rank] = Failure("rejected", problem, proven=True)
        else:
            gathered.values[rank] = result.values
        return not problem

    def _wrong_form(self, result: Result, form: Form) -> str | None:
        if result.tensors.keys() != form.lengths.keys():
            return f"it holds the tensors {shown(sorted(result.tensors))}, not {sorted(form.lengths)}"
        for name, length in form.lengths.items():
            tensor, dtype = result.tensors[name], self.row_dtype if name == ROW else self.dtype
            if tensor.layout != torch.strided or tensor.is_nested:
                return f"wrong layout: {name} is not dense"
            if tensor.shape != (length,):
                return f"wrong shape: {name} has {tuple(tensor.shape)}, not ({length},)"
            if tensor.dtype != dtype:
                return f"wrong dtype: {name} has {tensor.dtype}, not {dtype}"
        for name in (*form.numbers, "seconds"):
            if type(result.values.get(name)) not in (int, float):
                return f"its {name} is {shown(result.values.get(name))}, not a number"
        return None

    def _absurd_value(self, result: Result) -> str | None:
        for name, value in result.values.items():
            if isinstance(value, int | float) and not abs(value) <= (self.absurd_loss if name == "loss" else ABSURD):
                return f"absurd {name}: {value:.3g}"
        return None


def non_finite(result: Result) -> str | None:
    for name, tensor in result.tensors.items():
        if not all_finite(_inf_if_too_large(tensor)):
            return f"non-finite values: {name} holds NaN, Inf or a number too large to square"
    return None


def _sums(matrix: Tensor) -> Tensor:
    """Each is not finite if its row is unusable."""
    if matrix.dtype != torch.float64:
        return matrix.sum(dim=1)
    sums: Tensor = torch.linalg.vector_norm(matrix, dim=1)
    return sums.where(sums < LARGEST_SQUARABLE, math.inf)


def _inf_if_too_large(tensor: Tensor) -> Tensor:
    """A rule would drop a row that it cannot square, and lower f unseen. Only float64 has such numbers."""
    if tensor.dtype != torch.float64 or not tensor.numel():
        return tensor
    bounds = torch.stack(tensor.aminmax())
    return bounds.where(bounds.abs() < LARGEST_SQUARABLE, math.inf)
