import hashlib

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, mean_of
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.lanczos import top_eigenpair
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES

MOST_FOR_A_FULL_SOLUTION = 128  # rows; all eigenpairs cost n³, and the top one alone a multiple of n²


@RULES.register("caf")
class CovarianceAgnosticFilter(Rule):
    """Repeatedly lowers the weights of the updates that stick out along the top eigenvector of the covariance.

    The filter repeats while the weights sum to more than n - 2f. It returns the weighted mean from the iteration in
    which the top eigenvalue was lowest. With f = 0 the result is the mean. This rule computes the eigenvalues and
    eigenvectors exactly, while the authors' library ByzFL takes one power iteration from a random start.

    Cost: the distances, a few n x n eigenvalue problems and a weighted sum.
    Source: Allouah et al. 2025, [Towards Trustworthy Federated Learning with Untrusted
    Participants](https://arxiv.org/abs/2505.01874).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        n = len(rows)
        if f == 0:
            return mean_of(rows, np.arange(n))
        weights = filtered(rows.distances(), np.ones(n), n - 2 * f)
        return Aggregate(rows.weighted_sum(weights), weights)


@one_blas_thread
def filtered(distances: Floats, credit: Floats, least_credit: float) -> Floats:
    """Take credit away while more than `least_credit` is left, and return the weights of the lowest spread."""
    least, best, credit = np.inf, credit / credit.sum(), credit.copy()
    top_direction = _top_direction if len(credit) <= MOST_FOR_A_FULL_SOLUTION else _iterated_top_direction
    while credit.sum() > least_credit:
        weights, alive = credit / credit.sum(), np.flatnonzero(credit)
        spread, offsets = top_direction(distances[alive][:, alive], weights[alive])
        if spread < least:
            least, best = spread, weights
        if not offsets.any():
            break
        factors = 1 - (offsets / offsets.max()) ** 2
        credit[alive] *= np.where(factors < 1e-6, 0, factors)
    return np.asarray(best)


def centred_products(distances: Floats, weights: Floats) -> Floats:
    """Return the inner products of the rows' offsets from their weighted mean."""
    pull = distances @ weights
    return np.asarray((pull[:, None] + pull - distances - weights @ pull) / 2)


def _top_direction(distances: Floats, weights: Floats) -> tuple[float, Floats]:
    """Return the weighted covariance's top eigenvalue, and how far each row lies along its vector, up to a factor."""
    centred = centred_products(distances, weights)
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return float(values[-1]), np.abs(centred @ (roots * vectors[:, -1]))


def _iterated_top_direction(distances: Floats, weights: Floats) -> tuple[float, Floats]:
    """Return the same to about 10 digits, without forming the inner products."""
    unit, roots = float(distances.max()) or 1.0, np.sqrt(weights)

    def centred_times(vector: Floats) -> Floats:
        pull = distances @ (vector - weights * vector.sum()) / unit
        return np.asarray((weights @ pull - pull) / 2)

    # The start follows from all distances, so that attackers cannot choose a direction that it lacks.
    seed = int.from_bytes(hashlib.sha256((distances @ weights).tobytes()).digest())
    start = np.random.default_rng(seed).standard_normal(len(weights))
    value, vector = top_eigenpair(lambda each: roots * centred_times(roots * each), start)
    return value * unit, np.abs(centred_times(roots * vector))
