from dataclasses import dataclass
from typing import Literal

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors
from quorumsgd.aggregators.rows import Rows
from quorumsgd.hardware.devices import move
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, Positive


@RULES.register("centered_clipping")
@dataclass(frozen=True, kw_only=True)
class CenteredClipping(Rule):
    """Moves a centre by the mean of the updates' offsets from it, after clipping each offset to the length `tau`.

    The centre is zero in the first round, and the previous result in later rounds. It moves `iterations` times in a
    round. With `tau: auto`, offsets are clipped to their median length. A fixed `tau` that is greater than the
    gradients' norm gives no protection.

    Cost: for each iteration, the distances to one point and a weighted sum.
    Source: Karimireddy et al. 2021, [Learning from History for Byzantine Robust
    Optimization](https://arxiv.org/abs/2012.10333).
    """

    tau: Positive | Literal["auto"] = "auto"
    iterations: Count = 1

    keeps_state = True
    state_has_columns = True

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        centre = move(context.state["centre"], rows.device).to(rows.dtype) if context.state else None
        for _ in range(self.iterations):
            offsets = np.sqrt(rows.distances_to(centre))
            radius = float(np.median(offsets)) if self.tau == "auto" else self.tau
            weights = clipping_factors(offsets, radius) / len(rows)
            pulled = rows.weighted_sum(weights)
            centre = pulled if centre is None else pulled.add_(centre, alpha=1 - weights.sum())
        assert centre is not None
        return Aggregate(centre.clone(), weights, state={"centre": centre})  # the optimizer may change the vector
