from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors, lower_median
from quorumsgd.aggregators.kernels.plain import Floats, Kernels
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import NonNegative


@RULES.register("lasa")
@dataclass(frozen=True, kw_only=True)
class Lasa(Rule):
    """Clips the updates, makes them sparse, and averages each layer over those whose length and signs are typical.

    Each update is clipped to the median length. In its matrices and 2-d convolution kernels, the fraction `sparsity` of
    the values with the smallest magnitude is then set to zero. Each parameter tensor is a layer. In a layer, an update
    is kept if it passes two tests:

    - Its length is less than `length_radius` standard deviations from the median length.
    - Its fraction of positive signs is less than `sign_radius` standard deviations from the median fraction.

    If no update passes, all are kept. The rule ignores f. The weight that it reports for an update is the mean over all
    coordinates. If it is not given the model, as with flat vectors, the whole update is one layer. If it does not know
    the layers' shapes, it makes every layer sparse.

    The rule differs from the authors' code in two ways. It never drops an update's largest values when they tie at the
    cut. And an update that is zero in a layer counts as half positive there, while their code divides 0 by 0 and then
    keeps every update.

    Cost: the norms, a selection in each update, the layers' lengths and signs, and a weighted sum.
    Source: Xu et al. 2025, [Achieving Byzantine-Resilient Federated Learning via Layer-Adaptive Sparsified Model
    Aggregation](https://arxiv.org/abs/2409.01435).
    """

    sparsity: Annotated[float, Field(ge=0, lt=1)] = 0.3
    length_radius: NonNegative = 1.0
    sign_radius: NonNegative = 1.0

    unsliceable = "it compares each value with the rest of its update"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms = rows.norms()
        factors = clipping_factors(norms, lower_median(norms))  # they change no sign and no order within a row
        kernels, layers = rows.kernels(), _layers(context, rows.d)
        sparse = {name: at for name, at in layers.items() if _is_made_sparse(name, context)}
        cuts = self._floors(kernels, list(sparse.values()))
        parts, overall = [], np.zeros(len(rows))
        for name, at in layers.items():
            layer, floors = kernels.within(at), cuts if name in sparse else np.zeros(len(rows))
            squares, balance, nonzero = layer.census(floors)
            purities = (1 + balance / np.maximum(nonzero, 1)) / 2  # the share of the nonzero values that are positive
            is_kept = self._is_ordinary(factors * np.sqrt(squares), purities)
            weights = factors * is_kept / is_kept.sum()
            parts.append(layer.sparse_sum(weights, floors))
            overall += weights * layer.d / rows.d
        return Aggregate(torch.cat(parts) if len(parts) > 1 else parts[0], overall)

    def _floors(self, kernels: Kernels, layers: list[slice]) -> Floats:
        """Return the least size that each row keeps, by one cut for all these layers."""
        count = sum(at.stop - at.start for at in layers)
        if not self.sparsity or not count:
            return np.zeros(kernels.n)
        return kernels.floors(layers, max(1, int(count * (1 - self.sparsity))))

    def _is_ordinary(self, lengths: Floats, purities: Floats) -> NDArray[np.bool_]:
        is_ordinary = _is_near(lengths, self.length_radius) & _is_near(purities, self.sign_radius)
        return is_ordinary if is_ordinary.any() else ~is_ordinary


def _is_made_sparse(name: str, context: Context) -> bool:
    return context.shapes is None or len(context.shapes[name]) in (2, 4)


def _layers(context: Context, d: int) -> dict[str, slice]:
    """Return those that have columns, with both ends spelled out."""
    ends = {name: at.indices(d)[:2] for name, at in (context.layers or {"": slice(None)}).items()}
    return {name: slice(start, stop) for name, (start, stop) in ends.items() if start < stop}


def _is_near(values: Floats, radius: float) -> NDArray[np.bool_]:
    offsets = values - np.median(values)
    offsets /= np.abs(offsets).max() or 1  # so that no square overflows
    return np.asarray(np.abs(offsets) < radius * offsets.std() - 1e-12)  # rounding must not break a tie
