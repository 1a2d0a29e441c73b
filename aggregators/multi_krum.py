from dataclasses import dataclass

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.krum import krum_scores
from quorumsgd.aggregators.rows import Rows
from quorumsgd.errors import InputError
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count


@RULES.register("multi_krum")
@dataclass(frozen=True, kw_only=True)
class MultiKrum(Rule):
    """The mean of the `m` updates with the lowest Krum scores. The scores are computed once.

    `m` may be from 1 to n - f. The default is n - f - 2.

    Cost: the distances and a weighted sum.
    Source: Blanchard et al. 2017, Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent; its preprint
    is [Byzantine-Tolerant Machine Learning](https://arxiv.org/abs/1703.02757).
    """

    m: Count | None = None

    bound = Bound(2, 3)
    picks_by_krum_score = True

    def check(self, n: int, f: int) -> None:
        if self.m is not None and self.m > n - f:
            raise InputError(f"multi_krum cannot keep m={self.m} of {n} rows with f={f}. Set m from 1 to {n - f}.")

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        neighbours = len(rows) - f - 2
        scores = krum_scores(rows.distances(), neighbours)
        return mean_of(rows, lowest(scores, self.m or neighbours), scores)
