from dataclasses import dataclass

from quorumsgd.aggregators.base import Aggregate, Context, Rule, check_pivot, lowest, mean_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("monna")
@dataclass(frozen=True, kw_only=True)
class MoNNA(Rule):
    """The mean of the n - f updates nearest to update number `pivot`, including the pivot itself.

    The rule trusts the pivot, and gives no protection if that update is faulty. `pivot` is an index among the finite
    updates, and -1 is the last. After `bucketing`, the pivot may contain any worker's update.

    Cost: the distances to one point and a weighted sum.
    Source: Farhadkhani et al. 2023, [Robust Collaborative Learning with Linear Gradient
    Overhead](https://arxiv.org/abs/2209.10931).
    """

    pivot: int = -1

    def check(self, n: int, f: int) -> None:
        check_pivot("monna", self.pivot, n)

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        scores = rows.distances_to_row(self.pivot)
        return mean_of(rows, lowest(scores, len(rows) - f), scores)
