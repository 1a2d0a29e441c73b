from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, equal_weights, lowest
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, Positive

FAR = 1000  # rows this many median distances apart make inner products from distances cancel


@RULES.register("geometric_median")
@dataclass(frozen=True, kw_only=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances to the updates, found by smoothed Weiszfeld steps.

    The search starts at the mean of the most central majority of the updates. Each step weights an update by 1 /
    max(`nu`, its distance from the current point). The search stops after `iterations` steps, or once the weights
    change by less than 1e-9.

    Cost: the distances and a weighted sum; one more pass if some update is very far.
    Source: Pillutla et al. 2022, [Robust Aggregation for Federated Learning](https://arxiv.org/abs/1912.13445).
    """

    iterations: Count = 100
    nu: Positive = 1e-6

    @one_blas_thread
    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        n, distances = len(rows), rows.distances()
        majority = n // 2 + 1
        radii = np.sort(distances, axis=1)[:, majority - 1]
        central = lowest(radii, majority)
        centre = int(central[0])
        if distances.max() > FAR**2 * radii[centre]:
            gram = rows.gram(centre)
        else:
            gram = (distances[centre][:, None] + distances[centre] - distances) / 2

        weights, squared_norms = equal_weights(n, central), gram.diagonal()
        for _ in range(self.iterations):
            pull = gram @ weights
            closeness = 1 / np.maximum(np.sqrt(np.maximum(squared_norms - 2 * pull + weights @ pull, 0)), self.nu)
            previous, weights = weights, closeness / closeness.sum()
            if np.abs(weights - previous).sum() < 1e-9:
                break
        return Aggregate(rows.weighted_sum(weights), weights)
