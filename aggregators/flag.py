from dataclasses import dataclass
from typing import Literal

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import SHORTEST, Rows
from quorumsgd.errors import InputError
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, NonNegative


@RULES.register("flag", "flag_median")
@dataclass(frozen=True, kw_only=True)
class FlagMedian(Rule):
    """Fits an `r`-dimensional subspace to the updates' directions, and projects the sum of the directions onto it.

    The subspace is the flag median, which is found by `iterations` reweighted least-squares fits. The default `r` is n
    // 2 + 1. `lambda` adds the differences between all pairs of directions to the fit. The result is divided by r, so
    its norm is at most n / r, however large the gradients are. With `scale: median_norm`, the result gets the updates'
    median norm instead.

    An update's score is the fraction of its direction that lies outside the subspace. So the exact opposite of an
    honest update scores as low as that update does. The rule uses f only to check that there are enough updates.

    Cost: the inner products, n x n eigenvalue problems and a weighted sum.
    Source: Almasi et al. 2024, [Flag Aggregator: Scalable Distributed Training under Failures and Augmented Losses
    using Convex Optimization](https://arxiv.org/abs/2302.05865).
    """

    r: Count | None = None
    lambda_: NonNegative = 0.0
    iterations: Count = 5
    scale: Literal["reference", "median_norm"] = "reference"

    @one_blas_thread
    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        gram = rows.gram()
        norms = np.sqrt(gram.diagonal())
        inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > SHORTEST)
        cosines = inverse[:, None] * gram * inverse
        rank = self.r or len(rows) // 2 + 1
        basis = self._fit(cosines, rank)
        inside = cosines @ basis
        shares = basis @ inside.sum(axis=0) / rank
        if self.scale == "median_norm":
            length = np.sqrt(max(shares @ cosines @ shares, 0))
            shares *= np.median(norms) / length if length > 1e-12 else 0  # below that the direction is rounding
        return Aggregate(rows.weighted_sum(shares * inverse), scores=1 - (inside**2).sum(axis=1))

    def _fit(self, cosines: Floats, rank: int) -> Floats:
        """Return the subspace's orthonormal basis, each column as a combination of the rows' directions."""
        n = len(cosines)
        pair_factors = (1 - np.eye(n)) * self.lambda_ / max(n * (n - 1), 1)
        row_weights, pair_weights = np.ones(n), pair_factors
        for _ in range(self.iterations):
            factor = _factor(row_weights, pair_weights)
            values, vectors = np.linalg.eigh(factor.T @ cosines @ factor)
            top = np.flatnonzero(values > 1e-12 * max(values[-1], 0))[-rank:]
            basis = factor @ vectors[:, top] / np.sqrt(values[top])
            inside = cosines @ basis
            held = inside @ inside.T
            row_weights = _reweighted(held.diagonal())
            if self.lambda_:
                pair_weights = pair_factors * _reweighted(held.diagonal()[:, None] + held.diagonal() - 2 * held)
        return np.asarray(basis)


def _reweighted(held: Floats) -> Floats:
    return np.asarray((np.abs(1 - held) + 1e-7) ** -0.25)


def _factor(row_weights: Floats, pair_weights: Floats) -> Floats:
    """Return L, such that L L^T sums the outer products of all weighted terms, in the rows' coordinates."""
    if not pair_weights.any():
        return np.diag(row_weights)
    links = 2 * pair_weights**2  # each pair occurs in both orders
    try:
        return np.asarray(np.linalg.cholesky(np.diag(row_weights**2 + links.sum(axis=1)) - links), np.float64)
    except np.linalg.LinAlgError:
        raise InputError("flag's lambda is so large that the pairs drown the rows in rounding. Lower it.") from None
