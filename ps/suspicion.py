"""How far a worker stands apart. Each round yields three signs, and its score is the highest of their means over time.

- far: by how much its row is further from the aggregate than the median row is, up to twice as far.
- against: whether its row points away from the aggregate.
- shunned: how much less than an even share of the weight the rule gave it.
"""

import statistics

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows, Slices

SIGNS = ("far", "against", "shunned")
REJECTED = [1.0] * len(SIGNS)


def evidence(matrix: Tensor, ranks: Indices, result: Aggregate, slices: Slices | None = None) -> dict[int, list[float]]:
    rows = Rows.of(matrix, ranks, checked=True, slices=slices)
    return signs_of(ranks, result, rows.distances_and_dots(result.vector))


def signs_of(ranks: Indices, result: Aggregate, distances_and_dots: Floats) -> dict[int, list[float]]:
    squares, dots = distances_and_dots
    distances, against = np.sqrt(squares), dots < 0
    typical = statistics.median(distances.tolist())
    far = (distances.clip(typical, 2 * typical) / typical - 1) if typical else distances > 0
    shunned = np.zeros(len(ranks))
    if result.weights is not None and not result.is_by_size:
        shunned = _shunned(result.weights[ranks])
    return dict(zip(ranks.tolist(), np.array([far, against, shunned]).T.tolist(), strict=True))


def _shunned(weights: Floats) -> Floats:
    """It is negative for more than an even share, so that a worker's luck evens out over time."""
    if not weights.any():
        return weights
    telling = min(1, 2 * np.count_nonzero(weights) / len(weights))  # being left out means little if most are
    return np.asarray(telling * (1 - weights / weights.mean()))
