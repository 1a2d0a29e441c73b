"""The momentum of stateless workers, which the server keeps: one for each under a rule, and else one for all.

A momentum that a worker kept would hold every gradient since the start, so no audit of one step could vouch for it.
"""

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import clipping_factors
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.rows import Rows, Slices
from quorumsgd.hardware.devices import copy_into, move
from quorumsgd.messages import Tensors
from quorumsgd.task import Counted, Spec

# A gradient enters a momentum at no more than this many times the (f + 1)-th longest, which an honest one reaches.
# Otherwise one huge lie that no audit has met would rule that momentum for hundreds of steps.
LONGEST_GRADIENT = 3.0


class Momenta:
    """m = beta * m + (1 - beta) * g for each worker and segment. An absent worker's stays as it is."""

    def __init__(self, beta: float, spec: Spec, device: torch.device) -> None:
        self._beta = beta
        self._matrices = {
            segment: torch.zeros(spec.workers, form.segments[segment], dtype=spec.dtype, device=device)
            for form in spec.forms.values()
            for segment in (form.smoothed if beta else ())
        }
        self._next: dict[str, tuple[Tensor, Indices]] = {}  # of the round under way, and whose they are

    def smooth(self, segment: str, gradients: Tensor, ranks: Indices, f: int, slices: Slices | None = None) -> None:
        """Turn these ranks' rows of the matrix into their next momenta, if the server keeps that segment's."""
        if segment not in self._matrices:
            return
        factors = np.ones(len(ranks))
        if 0 < f < len(ranks):
            norms = Rows.of(gradients, ranks, checked=True, slices=slices).norms()
            factors = clipping_factors(norms, LONGEST_GRADIENT * np.sort(norms)[-f - 1])
        for rank, factor in zip(ranks.tolist(), factors.tolist(), strict=True):
            gradients[rank].mul_(factor * (1 - self._beta)).add_(self._matrices[segment][rank], alpha=self._beta)
        self._next[segment] = gradients, ranks

    def commit(self, counted: Counted) -> None:
        while self._next:
            segment, (smoothed, ranks) = self._next.popitem()
            for rank in ranks.tolist():
                self._matrices[segment][rank].copy_(smoothed[rank])

    def state_dict(self) -> Tensors:
        return {segment: matrix.to("cpu", copy=True) for segment, matrix in self._matrices.items()}

    def load_state_dict(self, state: Tensors) -> None:
        for segment, matrix in self._matrices.items():
            copy_into(matrix, state[segment])


class ServerMomentum:
    """The one momentum of the plain mean, which equals the mean of the momenta that the workers would keep."""

    def __init__(self, beta: float, spec: Spec, device: torch.device) -> None:
        self._beta, self._device = beta, device
        self._kept = {
            segment: torch.zeros(form.segments[segment], dtype=spec.dtype, device=device)
            for form in spec.forms.values()
            for segment in (form.smoothed if beta else ())
        }
        self._next: dict[str, Tensor] = {}  # of the round under way

    def smoothed(self, segment: str, mean: Tensor) -> Tensor:
        if segment not in self._kept:
            return mean
        self._next[segment] = self.preview(segment, mean, slice(None))
        return mean.copy_(self._next[segment])  # an optimizer may write to its gradient

    def preview(self, segment: str, mean: Tensor, columns: slice) -> Tensor:
        """Return what `smoothed` would give in these columns, given their mean."""
        if segment not in self._kept:
            return mean
        return mean.mul(1 - self._beta).add_(self._kept[segment][columns], alpha=self._beta)

    def commit(self, counted: Counted) -> None:
        self._kept, self._next = self._kept | self._next, {}

    def state_dict(self) -> Tensors:
        return self._kept

    def load_state_dict(self, state: Tensors) -> None:
        self._kept = {segment: move(state[segment], self._device).clone() for segment in self._kept}
