from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, NonNegative


@RULES.register("zeno")
@dataclass(frozen=True, kw_only=True)
class Zeno(Rule):
    """The mean of the n - f rows that lower the server's own loss most, less `rho` times their mean square.

    The loss is that after a step along the row, on `samples` samples of the `validation` split, drawn anew each round.
    So a run must set `validation`, and `Aggregator` needs `loss_after`.

    The penalty is the mean of a row's squares as in the authors' code, where the paper has their sum. Their script ties
    `rho` to the learning rate, draws 4 samples from the training set, and drops more rows than there are attackers.

    Cost: a forward pass for each row, the norms and a weighted sum.
    Source: Xie et al. 2019, [Zeno: Distributed Stochastic Gradient Descent with Suspicion-based
    Fault-tolerance](https://arxiv.org/abs/1805.10032).
    """

    rho: NonNegative = 0.0005
    samples: Count = 32

    bound = Bound(1, 1)
    unsliceable = "it needs a server's validation loss"
    needs = frozenset({"loss_after"})

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        assert context.loss_after is not None
        losses = np.array([context.loss_after(row, self.samples) for row in rows.columns(slice(None))])
        scores = losses + self.rho * rows.distances_to(None) / rows.d
        return mean_of(rows, lowest(scores, len(rows) - f), scores)
