from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("average", "mean")
class Average(Rule):
    """The mean of the updates. It is not robust, since one worker can move it anywhere.

    Cost: one weighted sum.
    """

    bound = Bound(0, 1)
    drops_any_number = True
    is_plain_mean = True

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        weights = context.shares(len(rows))
        return Aggregate(rows.weighted_sum(weights), weights, is_by_size=context.sizes is not None)
