import math
from dataclasses import dataclass

from torch import Tensor

from quorumsgd.aggregators.rows import Rows
from quorumsgd.attacks.base import InformedAttack, View
from quorumsgd.attacks.min_max import Direction, unit_push
from quorumsgd.registry import ATTACKS


@ATTACKS.register("min_sum")
@dataclass(frozen=True, kw_only=True)
class MinSum(InformedAttack):
    """Moves the honest mean until its sum of squared distances to the honest updates equals the highest of theirs.

    `direction` is as for `min_max`. The limit is the highest sum that any honest update has, as in the paper. The
    authors' notebooks take the lowest sum, which gives a shorter move.

    Source: Shejwalkar and Houmansadr 2021, [Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses
    for Federated Learning](https://doi.org/10.14722/ndss.2021.24498).
    """

    direction: Direction = "std"

    def forge(self, view: View) -> Tensor:
        reach = math.sqrt(Rows.of(view.honest, checked=True).distances_to(view.mean).max())
        return (view.mean + reach * unit_push(view, self.direction)).to(view.mean.dtype)
