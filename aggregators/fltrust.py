from dataclasses import dataclass

import numpy as np
import torch

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule
from quorumsgd.aggregators.rows import SHORTEST, Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count


@RULES.register("fltrust")
@dataclass(frozen=True, kw_only=True)
class FLTrust(Rule):
    """Weights each update by its cosine with the server's own gradient, if positive, and scales it to that length.

    In a run, the server holds `root_size` clean training samples, and computes its own gradient on them in each round.
    With `aggregate`, you pass that gradient as the option `root`.

    Cost: the norms, the inner products with one point and a weighted sum.
    Source: Cao et al. 2021, [FLTrust: Byzantine-robust Federated Learning via Trust
    Bootstrapping](https://arxiv.org/abs/2012.13995).
    """

    root_size: Count = 100

    bound = Bound(1, 1)

    unsliceable = "it needs a server's trusted gradient"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        assert context.root is not None
        root = context.root.to(rows.device, torch.float64)
        norms, length = rows.norms(), float(root.norm())
        factors = np.divide(length, norms, out=np.zeros_like(norms), where=norms > SHORTEST)
        trust = np.maximum(rows.dots(root) * factors, 0)  # the cosines, times a constant
        weights = trust / trust.sum() if trust.any() else trust
        return Aggregate(rows.weighted_sum(weights * factors), weights)
