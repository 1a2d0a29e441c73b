import numpy as np

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


def krum_scores(distances: Floats, neighbours: int) -> Floats:
    """Sum each row's squared distances to its nearest other rows."""
    return np.asarray(np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1))  # the first is its own 0


@RULES.register("krum")
class Krum(Rule):
    """The update with the lowest sum of squared distances to its n - f - 2 nearest neighbours.

    Cost: the distances.
    Source: Blanchard et al. 2017, Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent; its preprint
    is [Byzantine-Tolerant Machine Learning](https://arxiv.org/abs/1703.02757).
    """

    bound = Bound(2, 3)
    picks_by_krum_score = True

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        scores = krum_scores(rows.distances(), len(rows) - f - 2)
        return mean_of(rows, lowest(scores, 1), scores)
