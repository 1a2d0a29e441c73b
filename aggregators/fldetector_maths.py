"""The two estimates in `fldetector`: a product with the Hessian, and whether scores form two clusters."""

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.hardware.devices import move

REFERENCE_DRAWS = 10


def hessian_times(vector: Tensor, moves: Tensor, changes: Tensor) -> Tensor:
    """The compact form of L-BFGS. It is zero if the moves say nothing.

    Source: Byrd et al. 1994, "Representations of quasi-Newton matrices and their use in limited memory methods".
    """
    count, basis = len(moves), torch.cat([moves, changes, vector[None]]).double()
    gram = (basis @ basis.T).cpu().numpy()
    of_moves, mixed = gram[:count, :count], gram[:count, count:-1]
    with np.errstate(all="ignore"):
        scale, lower = mixed[-1, -1] / of_moves[-1, -1], np.tril(mixed, -1)
        middle = np.block([[scale * of_moves, lower], [lower.T, -np.diag(mixed.diagonal())]])
        stretch = np.repeat([scale, 1], count)
        projected = stretch * gram[:-1, -1]
        if not (np.isfinite(middle).all() and np.isfinite(projected).all()):
            return torch.zeros_like(basis[-1])
        factors = np.append(-stretch * np.linalg.lstsq(middle, projected)[0], scale)
    return move(torch.from_numpy(factors), basis.device) @ basis


def upper_cluster(scores: Floats, rng: np.random.Generator) -> Indices:
    """Return the higher of the two clusters of k-means, or nothing if the gap statistic prefers one cluster.

    Source: Tibshirani et al. 2001, "Estimating the number of clusters in a data set via the gap statistic".
    """
    if len(scores) < 3 or not np.ptp(scores) > 0:
        return np.zeros(0, np.intp)
    ascending = scores.argsort(kind="stable")
    own = (scores[ascending] - scores.min()) / np.ptp(scores)
    one, two = _dispersions(np.vstack([own, np.sort(rng.random((REFERENCE_DRAWS, len(scores))))]))
    best_two = np.maximum(two.min(axis=1), 1e-300)
    error = np.log(best_two[1:]).std() * np.sqrt(1 + 1 / REFERENCE_DRAWS)
    is_one = _gap(one) >= _gap(best_two) - error
    return ascending[:0] if is_one else ascending[two[0].argmin() + 1 :]


def _gap(dispersions: Floats) -> float:
    """The first is that of the scores. FLDetector's code takes the log of the others' mean, not the mean log."""
    return float(np.log(dispersions[1:].mean()) - np.log(dispersions[0]))


def _dispersions(samples: Floats) -> tuple[Floats, Floats]:
    """For each sorted row, the sum of squares around its mean, and around two means for each place to cut it."""
    n, sums, squares = samples.shape[1], samples.cumsum(axis=1), np.square(samples).sum(axis=1, keepdims=True)
    left, total, sizes = sums[:, :-1], sums[:, -1:], np.arange(1, n)
    return (squares - total**2 / n)[:, 0], squares - left**2 / sizes - (total - left) ** 2 / (n - sizes)
