from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, mean_of
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("caf")
@dataclass(frozen=True, kw_only=True)
class CovarianceAgnosticFilter(Rule):
    """Takes weight from the rows that stick out along the top eigenvector of the covariance, again and again.

    It goes on while the weights sum to more than n - 2f, and returns the weighted mean at which the top eigenvalue
    was lowest. The eigenpairs are exact. With f = 0 it is the mean.

    Cost: the distances, a few n x n eigenvalue problems and a weighted sum.
    Source: Allouah et al. 2025.
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        n = len(rows)
        if f == 0:
            return mean_of(rows, np.arange(n))
        distances, credit = rows.distances(), np.ones(n)
        least, best = np.inf, credit / n
        while credit.sum() > n - 2 * f:
            weights, alive = credit / credit.sum(), np.flatnonzero(credit)
            spread, offsets = _top_direction(distances[alive][:, alive], weights[alive])
            if spread < least:
                least, best = spread, weights
            if not offsets.any():
                break
            factors = 1 - (offsets / offsets.max()) ** 2
            credit[alive] *= np.where(factors < 1e-6, 0, factors)
        return Aggregate(rows.weighted_sum(best), best)


def _top_direction(distances: Floats, weights: Floats) -> tuple[float, Floats]:
    """Return the weighted covariance's top eigenvalue, and how far each row lies along its vector, up to a factor."""
    pull = distances @ weights
    centred = (pull[:, None] + pull - distances - weights @ pull) / 2
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return float(values[-1]), np.abs(centred @ (roots * vectors[:, -1]))
