import math
from dataclasses import dataclass

import numpy as np
import torch

from quorumsgd.aggregators.base import Aggregate, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, NonNegative

ABSURDLY_LONG = 1e6  # times the (f + 1)-th longest row


@RULES.register("dnc")
@dataclass(frozen=True, kw_only=True)
class DivideAndConquer(Rule):
    """The mean of the updates that stick out least along the top singular direction of some random coordinates.

    Each of the `iterations` draws as many coordinates as `coordinates` says, and keeps the n - floor(`c` f) updates
    that stick out least in them, or at least one. The rule averages the updates that every iteration has kept. If there
    are none, it averages those that the first iteration kept.

    One direction cannot expose every distant update: an update can hide behind a more distant one, or in coordinates
    that are not drawn. So, unlike the paper's rule, this one first drops each update that is over a million times as
    long as the (f + 1)-th longest, and lowers f by one for each. Below that factor, it sets no limit on the harm that
    an update can do. It has not been compared with code of its authors.

    Cost: the norms and a weighted sum.
    Source: Shejwalkar and Houmansadr 2021, [Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses
    for Federated Learning](https://doi.org/10.14722/ndss.2021.24498).
    """

    iterations: Count = 1
    coordinates: Count = 10_000
    c: NonNegative = 1.0

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        plausible = _of_plausible_length(rows.norms(), f)
        dropped = len(rows) - len(plausible)
        scores = np.full(len(rows), np.inf)
        selected, scores[plausible] = self._select(rows.subset(plausible), f - dropped, context.seed)
        return mean_of(rows, plausible[selected], scores)

    def _select(self, rows: Rows, f: int, seed: int) -> tuple[Indices, Floats]:
        """Return the rows to average, and every row's mean score."""
        n, rng = len(rows), np.random.default_rng(seed)
        scores = np.stack([self._scores(rows, rng) for _ in range(self.iterations)])
        kept = lowest(scores, max(1, n - math.floor(self.c * f)))
        always = np.flatnonzero(np.bincount(kept.ravel(), minlength=n) == self.iterations)
        return always if len(always) else kept[0], scores.mean(axis=0)

    def _scores(self, rows: Rows, rng: np.random.Generator) -> Floats:
        columns = np.sort(rng.choice(rows.whole_d, min(self.coordinates, rows.whole_d), replace=False))
        sample = rows.columns(torch.from_numpy(columns), torch.float64)
        centred = sample - sample.mean(dim=0)
        scaled = centred / centred.abs().max().clamp(min=1e-300)  # so that the products cannot overflow
        direction = torch.linalg.eigh(scaled @ scaled.T).eigenvectors[:, -1] @ scaled
        direction = torch.nn.functional.normalize(direction, dim=0)
        return np.asarray((centred * direction).sum(dim=1).square().cpu().numpy())


def _of_plausible_length(norms: Floats, f: int) -> Indices:
    """Return all rows but at most f. One of the f + 1 longest is honest, so the shortest of those sets the scale."""
    scale = np.sort(norms)[-1 - f]
    return np.flatnonzero(norms <= ABSURDLY_LONG * scale)
