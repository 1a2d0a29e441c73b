from dataclasses import dataclass

import numpy as np
import torch

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors, equal_weights
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import SHORTEST, Rows
from quorumsgd.hardware.devices import move
from quorumsgd.registry import RULES
from quorumsgd.registry.options import NonNegative


@RULES.register("flame")
@dataclass(frozen=True, kw_only=True)
class Flame(Rule):
    """Keeps the majority whose models are closest in angle, clips their updates to the median length, and adds noise.

    A worker's model here is the server's model after a step along that worker's update. If the rule is not given the
    model, as in `aggregate`, it takes the angles between the updates. The majority is the first cluster of more than
    half of the workers that single linkage forms, which is what the paper's settings of HDBSCAN give. The noise is
    normal, and its standard deviation in each coordinate is `noise` times the median length.

    The rule ignores f. It follows the paper, and has not been compared with code of its authors.

    Cost: the pairwise distances, two passes for lengths, a weighted sum and the noise.
    Source: Nguyen et al. 2022, [FLAME: Taming Backdoors in Federated
    Learning](https://www.usenix.org/conference/usenixsecurity22/presentation/nguyen).
    """

    noise: NonNegative = 0.001

    unsliceable = "it needs the whole model"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms, distances = rows.norms(), _cosine_distances(rows, context)
        radius = float(np.median(norms))
        weights = equal_weights(len(rows), _majority(distances)) * clipping_factors(norms, radius)
        vector = rows.weighted_sum(weights)
        if self.noise:
            draws = torch.randn(rows.d, generator=context.generator())
            vector.add_(move(draws, rows.device), alpha=min(self.noise * radius, torch.finfo(rows.dtype).max / 1e3))
        return Aggregate(vector, weights, np.median(distances, axis=1))


def _cosine_distances(rows: Rows, context: Context) -> Floats:
    """The models are nearly parallel, so this goes by their differences: a cosine would round to 1."""
    origin = None
    if context.parameters is not None and context.step_size > 0:
        origin = move(context.parameters(), rows.device).double() / context.step_size
    lengths = np.maximum(np.sqrt(rows.distances_to(origin)), SHORTEST)
    across = np.maximum(rows.distances() - np.square(lengths - lengths[:, None]), 0)
    return np.asarray(np.minimum(across, 4 * np.outer(lengths, lengths)) / (2 * np.outer(lengths, lengths)))


def _majority(distances: Floats) -> Indices:
    """Join the nearest clusters until one holds more than half of the rows. Equally near ones are joined together."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if (n := len(distances)) < 2:
        return np.arange(n)
    merges = linkage(distances[np.triu_indices(n, 1)], "single")
    height = merges[merges[:, 3] > n // 2][0, 2]
    labels = fcluster(merges, height, "distance")
    return np.flatnonzero(labels == np.bincount(labels).argmax())
