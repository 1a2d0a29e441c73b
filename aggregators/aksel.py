import torch

from quorumsgd.aggregators.base import Aggregate, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("aksel")
class Aksel(Rule):
    """The mean of the half of the updates, rounded up, that lie nearest to the coordinate-wise median.

    Cost: one sort, the distances to one point and a weighted sum.
    Source: Boussetta et al. 2021, [AKSEL: Fast Byzantine SGD](https://doi.org/10.4230/LIPIcs.OPODIS.2020.8).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        scores = rows.distances_to(rows.median(dtype=torch.float64))  # a rounded midpoint would break ties
        return mean_of(rows, lowest(scores, (len(rows) + 1) // 2), scores)
