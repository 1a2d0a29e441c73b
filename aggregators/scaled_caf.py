import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors, mean_of
from quorumsgd.aggregators.caf import filtered
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES

NEGLIGIBLE_VARIANCE = 0.01  # of the mean one, so that a coordinate in which next to nothing happens counts for little


@RULES.register("scaled_caf")
@dataclass(frozen=True, kw_only=True)
class ScaledCaf(Rule):
    """Clips the updates, filters them as `caf` does with each coordinate scaled by its spread, and clamps the result.

    1. **Clip.** The shortest updates are left as they are: the fraction `clip` of all updates, and at least f. The
       others are scaled down to the length of the shortest among them.
    2. **Filter.** The filter of `caf` runs on distances in which each coordinate's squared difference is divided by
       that coordinate's standard deviation. Honest updates differ mostly in a few coordinates, and without this scaling
       their spread would hide an attack in all the others. An update that was c times as long as the (f + 1)-th longest
       enters the filter with 1 / c² of the usual weight.
    3. **Clamp.** Each coordinate of the weighted mean is clamped to the range of the updates' values, without the k
       smallest and the k largest. k is `trim` times f, but at most a third of the updates, and at least f.

    **Whatever f updates contain, each coordinate of the result lies within the range of the other updates**, up to
    rounding. With f = 0 the result is the mean. The weights that the rule reports are those before the clamp.

    Cost: that of `arc+caf`, and one more pass for the variances.
    Source: this project.
    """

    clip: Annotated[float, Field(ge=0, le=0.5)] = 0.35
    trim: Annotated[float, Field(ge=1, le=1000)] = 1.0

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        if f == 0:
            return mean_of(rows, np.arange(len(rows)))
        weights = self.filtered_weights(rows, f)
        return Aggregate(self.clamped(rows, weights, f), weights)

    def filtered_weights(self, rows: Rows, f: int) -> Floats:
        n, norms = len(rows), rows.norms()
        ascending = np.sort(norms)
        radius = ascending[max(f, int(self.clip * n))]
        clipping = clipping_factors(norms, radius)
        typical_value = radius / math.sqrt(rows.whole_d) or 1  # as the unit, so that no square overflows
        distances = rows.mixed(np.diag(clipping / typical_value)).rescaled_distances(partial(_column_scales, rows))
        credit = clipping_factors(norms, ascending[-f - 1]) ** 2
        return filtered(distances, credit, n - 2 * f) * clipping

    def clamped(self, rows: Rows, weights: Floats, f: int) -> Tensor:
        trimmed = max(f, min(int(self.trim * f), len(rows) // 3))
        return rows.clamped_sum(weights, trimmed)


def _column_scales(rows: Rows, variances: Tensor) -> Tensor:
    relative = variances.div_(rows.mean_over_columns(variances).clamp(min=torch.finfo(variances.dtype).tiny))
    return relative.add_(NEGLIGIBLE_VARIANCE).rsqrt_().sqrt_()
