import numpy as np

from quorumsgd.aggregators.base import Context, PreAggregator, equal_weights, lowest
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES


@RULES.register("nnm")
class NearestNeighbourMixing(PreAggregator):
    """Replaces each update by the mean of its n - f nearest updates, itself included.

    Cost: the distances, and a mix of the updates in each later pass.
    Source: Allouah et al. 2023, [Fixing by Mixing: A Recipe for Optimal Byzantine ML under
    Heterogeneity](https://arxiv.org/abs/2302.01772).
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Floats:
        n = len(rows)
        distances = rows.distances()
        np.fill_diagonal(distances, -1)  # a row comes before its own duplicates
        return np.stack([equal_weights(n, nearest) for nearest in lowest(distances, n - f)])
