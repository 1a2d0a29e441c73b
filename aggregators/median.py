from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("median")
class Median(Rule):
    """The median of each coordinate. With an even number of updates, it is the midpoint of the two middle values.

    Cost: one sort.
    Source: Yin et al. 2018, [Byzantine-Robust Distributed Learning: Towards Optimal Statistical
    Rates](https://arxiv.org/abs/1803.01498).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        return Aggregate(rows.median())
