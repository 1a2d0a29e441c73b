"""The workers' momenta, which the server keeps when it audits.

A momentum that a worker kept would hold every gradient since the start, so no audit of one step could vouch for it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import clipping_factors
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.compute.learner import Learner
from quorumsgd.hardware.devices import copy_into
from quorumsgd.messages import Form, Tensors

# A gradient enters a momentum at no more than this many times the (f + 1)-th longest, which an honest one reaches.
# Otherwise one huge lie that no audit has met would rule that momentum for hundreds of steps.
LONGEST_GRADIENT = 3.0


class Momenta:
    """m = beta * m + (1 - beta) * g for each worker and segment. An absent worker's stays as it is."""

    def __init__(self, beta: float, workers: int, forms: Iterable[Form], learner: Learner) -> None:
        self._beta = beta
        self._matrices = {
            segment: torch.zeros(workers, form.segments[segment], dtype=learner.dtype, device=learner.device)
            for form in forms
            for segment in (form.smoothed if beta else ())
        }

    def __contains__(self, segment: str) -> bool:
        return segment in self._matrices

    def smooth(self, segment: str, gradients: Tensor, ranks: Indices, f: int) -> None:
        """Turn these ranks' rows of the matrix into their next momenta."""
        factors = np.ones(len(ranks))
        if 0 < f < len(ranks):
            norms = Rows.of(gradients, ranks, checked=True).norms()
            factors = clipping_factors(norms, LONGEST_GRADIENT * np.sort(norms)[-f - 1])
        for rank, factor in zip(ranks.tolist(), factors.tolist(), strict=True):
            gradients[rank].mul_(factor * (1 - self._beta)).add_(self._matrices[segment][rank], alpha=self._beta)

    def keep(self, segment: str, smoothed: Tensor, ranks: Indices) -> None:
        """Take them over, now that the round has succeeded."""
        for rank in ranks.tolist():
            self._matrices[segment][rank].copy_(smoothed[rank])

    def state_dict(self) -> Tensors:
        return {segment: matrix.to("cpu", copy=True) for segment, matrix in self._matrices.items()}

    def load_state_dict(self, state: Tensors) -> None:
        for segment, matrix in self._matrices.items():
            copy_into(matrix, state[segment])
