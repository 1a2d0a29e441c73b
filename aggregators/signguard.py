from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from quorumsgd.aggregators.base import Aggregate, Context, Rule, clipping_factors, lower_median
from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Share

MOST_SHIFTS = 300


@RULES.register("signguard")
@dataclass(frozen=True, kw_only=True)
class SignGuard(Rule):
    """The mean of the updates with a typical length and a typical mix of signs, each clipped to the median length.

    A length is typical if it lies between `lower` and `upper` times the median length.

    For the signs, the rule takes one stretch of adjacent coordinates, which starts at a random place and covers the
    fraction `share` of all coordinates. There it finds each update's fractions of positive, zero and negative values,
    and divides each of the three by its highest value among the updates. It clusters the updates by these numbers with
    mean shift, and those in the largest cluster are typical. The bandwidth is the mean distance within which an update
    finds half of the updates. The rule ignores f.

    The authors' code takes the bandwidth from at most 50 updates, while this rule takes it from all. If no update
    passes both tests, their result is NaN, and this rule's is zero.

    Cost: the norms, a sample of the columns and a weighted sum.
    Source: Xu et al. 2022, [Byzantine-robust Federated Learning through Collaborative Malicious Gradient
    Filtering](https://arxiv.org/abs/2109.05872).
    """

    lower: Share = 0.1
    upper: Annotated[float, Field(ge=1)] = 3.0
    share: Annotated[float, Field(gt=0, le=1)] = 0.1

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        norms = rows.norms()
        median = float(np.median(norms))
        is_kept = (self.lower * median < norms) & (norms < self.upper * median)
        is_kept &= np.isin(np.arange(len(rows)), largest_cluster(self._sign_shares(rows, context.seed)))
        weights = is_kept * clipping_factors(norms, lower_median(norms)) / max(1, is_kept.sum())
        return Aggregate(rows.weighted_sum(weights), weights)

    def _sign_shares(self, rows: Rows, seed: int) -> Floats:
        """Return each row's shares of positive, zero and negative values, relative to the highest of each."""
        count = max(1, int(self.share * rows.whole_d))
        start = int(np.random.default_rng(seed).integers(max(1, rows.whole_d - count)))
        signs = rows.columns(torch.arange(start, start + count)).sign_().double()
        balance, nonzero = torch.stack([signs.sum(dim=1), signs.abs_().sum(dim=1)]).cpu().numpy()
        shares = np.stack([(nonzero + balance) / 2, count - nonzero, (nonzero - balance) / 2]).T / count
        return np.asarray(shares / (shares.max(axis=0) + 1e-8))


def largest_cluster(points: Floats) -> Indices:
    """Mean shift with a flat kernel from a grid. One that is beyond the bandwidth of all modes joins none."""
    bandwidth = np.sort(_distances(points, points))[:, max(0, len(points) // 2 - 1)].mean() + 1e-12
    to_modes = _distances(points, _modes(points, bandwidth))
    (members,) = np.nonzero(to_modes.min(axis=1) <= bandwidth)
    labels = to_modes[members].argmin(axis=1)
    return np.asarray(members[labels == np.bincount(labels).argmax()])


def _seeds(points: Floats, bandwidth: float) -> Floats:
    """Round the points to a grid of that width, unless this merges none of them, as scikit-learn's bin seeding does."""
    cells = np.unique(np.round(points / bandwidth), axis=0)
    return points if len(cells) == len(points) else cells * bandwidth


@one_blas_thread
def _modes(points: Floats, bandwidth: float) -> Floats:
    """Return them by falling density, without those that lie within the bandwidth of a denser one."""
    centres = _seeds(points, bandwidth)
    within = np.zeros((len(centres), len(points)), bool)
    for _ in range(MOST_SHIFTS):
        before, within = within, _distances(centres, points) <= bandwidth
        if (within == before).all():
            break
        centres = within @ points / within.sum(axis=1, keepdims=True)
    centres = centres[np.lexsort((*centres.T[::-1], within.sum(axis=1)))[::-1]]
    modes = []
    while len(centres):
        modes.append(centres[0])
        centres = centres[_distances(centres[:1], centres)[0] > bandwidth]
    return np.stack(modes)


def _distances(some: Floats, others: Floats) -> Floats:
    return np.asarray(np.linalg.norm(some[:, None] - others, axis=2))
