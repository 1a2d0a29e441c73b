from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Bound, Context, Rule, lowest, mean_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count, NonNegative


@RULES.register("zeno")
@dataclass(frozen=True, kw_only=True)
class Zeno(Rule):
    """The mean of the n - f updates that lower the server's own loss most, after a penalty for their size.

    An update's score is the loss after a step along it, plus `rho` times the mean of its squared values. The loss is
    measured on `samples` samples of the `validation` split, which are drawn again in each round. So a run must set
    `validation`, and an `Aggregator` needs `loss_after`.

    The penalty uses the mean of the squares, as the authors' code does, while the paper uses their sum. The authors'
    script ties `rho` to the learning rate, draws 4 samples from the training set, and drops more updates than there are
    attackers.

    Cost: a forward pass for each update, the norms and a weighted sum.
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
