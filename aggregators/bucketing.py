from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Bound, Context, PreAggregator, equal_weights
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count


@RULES.register("bucketing")
@dataclass(frozen=True, kw_only=True)
class Bucketing(PreAggregator):
    """Shuffles the updates, and replaces each group of `size` by its mean. The last group may be smaller.

    Cost: a mix of the updates in each later pass.
    Source: Karimireddy et al. 2022, [Byzantine-Robust Learning on Heterogeneous Datasets via
    Bucketing](https://arxiv.org/abs/2006.09365).
    """

    size: Count = 2

    bound = Bound(0, 1)
    keeps_order = False

    def rows_out(self, n: int) -> int:
        return -(-n // self.size)

    def rows_in(self, wanted: int) -> int:
        return (wanted - 1) * self.size + 1

    def __call__(self, rows: Rows, f: int, context: Context) -> Floats:
        n = len(rows)
        order = np.random.default_rng(context.seed).permutation(n)
        return np.stack([equal_weights(n, order[start : start + self.size]) for start in range(0, n, self.size)])
