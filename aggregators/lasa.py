from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors, lower_median
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import NonNegative


@RULES.register("lasa")
@dataclass(frozen=True, kw_only=True)
class Lasa(Rule):
    """Clips rows and makes them sparse, then averages each layer over the rows whose length and signs are ordinary.

    Rows are clipped to the median length. Among its matrices and 2-d convolution kernels, a row loses the share
    `sparsity` of values that are smallest in size. In a layer it is kept if its length is less than `length_radius`
    standard deviations from the median length, and its share of positive signs less than `sign_radius` from the median
    share. If no row is kept, all are. Each parameter tensor is a layer. It ignores f, and the weights that it reports
    are the means over all coordinates.

    Without the model, as with flat rows, the whole row is one layer. Without the layers' shapes, all are made sparse.

    Unlike the authors' code, it never drops a row's largest values when they tie at the cut, and a row that is zero in
    a layer counts as half positive there, where their 0 / 0 lets every row in.

    Cost: the norms, a selection in each row, and a few passes over a copy.
    Source: Xu et al. 2025, [Achieving Byzantine-Resilient Federated Learning via Layer-Adaptive Sparsified Model
    Aggregation](https://arxiv.org/abs/2409.01435).
    """

    sparsity: Annotated[float, Field(ge=0, lt=1)] = 0.3
    length_radius: NonNegative = 1.0
    sign_radius: NonNegative = 1.0

    unsliceable = "it compares each value with the rest of its row"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms = rows.norms()
        factors = clipping_factors(norms, lower_median(norms))  # they change no sign and no order within a row
        matrix = rows.columns(slice(None))
        layers = {name: matrix[:, at] for name, at in (context.layers or {"": slice(None)}).items()}
        self._make_sparse([layer for name, layer in layers.items() if _is_made_sparse(name, context)])
        parts, overall = [], np.zeros(len(rows))
        for columns in filter(Tensor.numel, layers.values()):
            layer = Rows.of(columns, checked=True)
            is_kept = self._is_ordinary(factors * layer.norms(), _purities(columns))
            weights = factors * is_kept / is_kept.sum()
            parts.append(layer.weighted_sum(weights))
            overall += weights * layer.d / rows.d
        return Aggregate(torch.cat(parts), overall)

    def _make_sparse(self, layers: list[Tensor]) -> None:
        """Zero each row's smallest values in place, by one cut for all these layers."""
        widths = [layer.shape[1] for layer in layers]
        count = sum(widths)
        if not self.sparsity or not count:
            return
        sizes = layers[0].new_empty(len(layers[0]), count)  # used twice, since new memory costs more than a pass
        pairs = list(zip(layers, sizes.split(widths, dim=1), strict=True))
        for layer, part in pairs:
            torch.abs(layer, out=part)
        smallest = _smallest_beyond(sizes, place=count - max(1, int(count * (1 - self.sparsity))))
        for layer, part in pairs:
            layer.mul_(torch.abs(layer, out=part).ge_(smallest))

    def _is_ordinary(self, lengths: Floats, purities: Floats) -> NDArray[np.bool_]:
        is_ordinary = _is_near(lengths, self.length_radius) & _is_near(purities, self.sign_radius)
        return is_ordinary if is_ordinary.any() else ~is_ordinary


def _is_made_sparse(name: str, context: Context) -> bool:
    return context.shapes is None or len(context.shapes[name]) in (2, 4)


def _smallest_beyond(sizes: Tensor, place: int) -> Tensor:
    """Return the next number above each row's sorted value at `place`, or its largest. It may reorder `sizes`."""
    if sizes.is_cpu:  # numpy selects many times faster
        sizes.numpy().partition(place)
    else:
        sizes = sizes.sort(dim=1).values
    return sizes[:, place, None].nextafter(sizes[:, place:].amax(dim=1, keepdim=True))


def _purities(columns: Tensor) -> Floats:
    """The share of each row's nonzero values that are positive, or a half if it has none."""
    signs = columns.sign()
    balance, nonzero = torch.stack([signs.sum(dim=1), signs.abs_().sum(dim=1)]).cpu().double().numpy()
    return np.asarray((1 + balance / np.maximum(nonzero, 1)) / 2)


def _is_near(values: Floats, radius: float) -> NDArray[np.bool_]:
    offsets = values - np.median(values)
    offsets /= np.abs(offsets).max() or 1  # so that no square overflows
    return np.asarray(np.abs(offsets) < radius * offsets.std() - 1e-12)  # rounding must not break a tie
