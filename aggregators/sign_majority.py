from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("sign_majority")
class SignMajority(Rule):
    """For each coordinate, the sign of the sum of the updates' signs. It needs a small learning rate.

    Cost: one pass.
    Source: Bernstein et al. 2019, [signSGD with Majority Vote is Communication Efficient and Fault
    Tolerant](https://arxiv.org/abs/1810.05291).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        return Aggregate(rows.sign_sums().sign_())
