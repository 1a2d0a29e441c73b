import numpy as np

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, equal_weights
from quorumsgd.aggregators.krum import krum_scores
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("bulyan")
class Bulyan(Rule):
    """Selects n - 2f updates by repeated Krum, then averages each coordinate's n - 4f values nearest to their median.

    Before each pick, the q updates that are left are scored again. An update's score is the sum of the squared
    distances to its max(1, q - f - 2) nearest neighbours among them, and the one with the lowest score is picked.

    Cost: the distances and one sort.
    Source: El Mhamdi et al. 2018, [The Hidden Vulnerability of Distributed Learning in
    Byzantium](https://arxiv.org/abs/1802.07927).
    """

    bound = Bound(4, 3)
    picks_by_krum_score = True

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        n, distances = len(rows), rows.distances()
        pool = np.arange(n)
        while len(pool) > 2 * f:
            scores = krum_scores(distances[pool][:, pool], max(1, len(pool) - f - 2))
            pool = np.delete(pool, scores.argmin())
        selected = np.delete(np.arange(n), pool)
        return Aggregate(rows.subset(selected).median(keep=n - 4 * f), equal_weights(n, selected))
