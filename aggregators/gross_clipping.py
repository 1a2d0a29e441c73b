"""The plain model's mean. It is no defence, and so it is not in the registry."""

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors
from quorumsgd.aggregators.rows import Rows

LEAST_FACTOR = 10


class ClippedMean(Rule):
    """The mean, with each row cut to max(n, 10) times the length of the (f + 1)-th longest.

    At the mean's optimum the rows cancel, so one site that is unlike all others is up to n - 1 times as long as they.
    Where the sites are weighed, the inverse of a row's share takes the place of n.
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms, shares = rows.norms(), context.shares(len(rows))
        radii = np.maximum(1 / shares, LEAST_FACTOR) * np.sort(norms)[-f - 1]
        weights = clipping_factors(norms, radii) * shares
        return Aggregate(rows.weighted_sum(weights), weights)
