from quorumsgd.aggregators.base import Aggregate, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("cge")
class ComparativeGradientElimination(Rule):
    """The mean of the n - f shortest updates.

    Cost: the norms and a weighted sum.
    Source: Gupta and Vaidya 2020, [Fault-Tolerance in Distributed Optimization: The Case of
    Redundancy](https://doi.org/10.1145/3382734.3405748).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms = rows.norms()
        return mean_of(rows, lowest(norms, len(rows) - f), norms)
