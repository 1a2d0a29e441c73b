from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("phocas")
class Phocas(Rule):
    """For each coordinate, the mean of the n - f values nearest to the trimmed mean.

    Cost: one sort.
    Source: Xie et al. 2018, [Phocas: dimensional Byzantine-resilient stochastic gradient
    descent](https://arxiv.org/abs/1805.09682).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        return Aggregate(rows.rank_mean(f, len(rows) - f, keep=len(rows) - f))
