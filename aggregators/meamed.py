from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("meamed")
class MeaMed(Rule):
    """For each coordinate, the mean of the n - f values nearest to the median.

    Cost: one sort.
    Source: Xie et al. 2018, [Generalized Byzantine-tolerant SGD](https://arxiv.org/abs/1802.10116).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        return Aggregate(rows.median(keep=len(rows) - f))
