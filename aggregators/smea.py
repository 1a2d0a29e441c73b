from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, mean_of
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.mda import check_subsets
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count


@RULES.register("smea")
@dataclass(frozen=True, kw_only=True)
class SmallestMaximumEigenvalueAveraging(Rule):
    """The mean of the subset of n - f updates whose covariance has the smallest top eigenvalue.

    The search is exact, while the authors' library ByzFL estimates each eigenvalue by one power iteration. The rule
    refuses an n and f that give more than `max_subsets` subsets. A subset of k > 100 updates counts as (k / 100)^3
    subsets, since its eigenvalues cost that much more.

    Cost: the distances, an eigenvalue problem for each subset and a weighted sum.
    Source: Allouah et al. 2023, [On the Privacy-Robustness-Utility Trilemma in Distributed
    Learning](https://arxiv.org/abs/2302.04787).
    """

    max_subsets: Count = 1_000_000

    def check(self, n: int, f: int) -> None:
        check_subsets("smea", n, f, self.max_subsets, each=max(1, (n - f) ** 3 // 100**3) if f else 1)

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        size, distances = len(rows) - f, rows.distances()
        subsets = combinations(range(len(rows)), size)
        least, selected = np.inf, np.arange(size)
        while len(batch := np.array(list(islice(subsets, 1 + 2**20 // size**2)))):
            spreads = _spreads(distances[batch[:, :, None], batch[:, None, :]])
            if spreads.min() < least / _TIE:
                least = spreads.min()
                selected = batch[np.argmax(spreads <= least * _TIE)]
        return mean_of(rows, selected)


_TIE = 1 + 1e-12  # equal subsets in another order differ by rounding


@one_blas_thread
def _spreads(distances: Floats) -> Floats:
    """Return a fixed multiple of the covariance's top eigenvalue, for each matrix of squared distances."""
    centred = distances - distances.mean(axis=1, keepdims=True)
    centred -= centred.mean(axis=2, keepdims=True)
    return np.asarray(np.abs(np.linalg.eigvalsh(-centred)[:, -1]))
