import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule
from quorumsgd.aggregators.rows import Rows
from quorumsgd.errors import InputError
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Index

DEVIATIONS = 1.25  # of the sum of n random signs, whose standard deviation is √n


@RULES.register("robust_lr", "rlr", "robust_learning_rate")
@dataclass(frozen=True, kw_only=True)
class RobustLearningRate(Rule):
    """The mean of the updates, negated in each coordinate where the sum of their signs is below `threshold` in size.

    The rule is designed against backdoors: the model unlearns a change that only a few workers ask for. It does not
    limit an update's length, so put `clipping` or `arc` before it.

    A higher threshold stops more backdoors, and costs accuracy. The authors set it for each experiment: 4 for 10
    workers, and 8 for 33 and for 40. `auto` is 1.25 √n rounded up, which gives those three values, but it is at least f
    + 1 and at most n. `null` means f + 1, the lowest threshold that f attackers cannot reach alone. The authors' mean
    weights each worker by its number of samples, while this rule weights all workers alike.

    Cost: a weighted sum, and one pass for the signs.
    Source: Ozdayi et al. 2021, [Defending against Backdoors in Federated Learning with Robust Learning
    Rate](https://arxiv.org/abs/2007.03767).
    """

    threshold: Index | Literal["auto"] | None = "auto"

    def check(self, n: int, f: int) -> None:
        if isinstance(self.threshold, int) and self.threshold > n:
            raise InputError(
                f"robust_lr has threshold {self.threshold}, but there are {n} rows. Set it to {n} or less."
            )

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        mean = rows.weighted_sum(np.full(len(rows), 1 / len(rows)))
        margins = rows.sign_sums().abs_().sub_(self._threshold(len(rows), f) - 0.5)
        return Aggregate(mean.mul_(margins.sign_()))

    def _threshold(self, n: int, f: int) -> int:
        if self.threshold is None:
            return f + 1
        if self.threshold == "auto":
            beyond_chance = math.ceil(DEVIATIONS * math.sqrt(n))
            return min(n, max(beyond_chance, f + 1))
        return self.threshold
