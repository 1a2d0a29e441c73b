from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, check_pivot, equal_weights
from quorumsgd.aggregators.rows import Rows
from quorumsgd.hardware.devices import move
from quorumsgd.registry import RULES


@RULES.register("condense")
@dataclass(frozen=True, kw_only=True)
class Condense(Rule):
    """Each coordinate is the median with probability `p`, and otherwise the value in update number `pivot`.

    The rule trusts the pivot, and gives no protection if that update is faulty. `pivot` is an index among the finite
    updates, and -1 is the last. After `bucketing`, the pivot may contain any worker's update.

    Cost: one sort and d random draws.
    Source: Almasi et al. 2024, [the code of Flag Aggregator](https://github.com/hamidralmasi/FlagAggregator).
    """

    p: Annotated[float, Field(gt=0, le=1)] = 0.9
    pivot: int = -1

    bound = Bound(2, 2)
    unsliceable = "it draws for all columns from one generator"

    def check(self, n: int, f: int) -> None:
        check_pivot("condense", self.pivot, n)

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        median = rows.median()
        trusted = rows.weighted_sum(equal_weights(len(rows), np.array([self.pivot])))
        from_median = torch.rand(rows.d, generator=context.generator()) < self.p
        return Aggregate(torch.where(move(from_median, rows.device), median, trusted))
