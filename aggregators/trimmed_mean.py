from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("trimmed_mean", "trmean")
class TrimmedMean(Rule):
    """The mean of each coordinate without its f smallest and f largest values.

    Cost: one sort.
    Source: Yin et al. 2018, [Byzantine-Robust Distributed Learning: Towards Optimal Statistical
    Rates](https://arxiv.org/abs/1803.01498).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        return Aggregate(rows.rank_mean(f, len(rows) - f))
