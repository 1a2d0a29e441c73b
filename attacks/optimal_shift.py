from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, View
from quorumsgd.attacks.search import strongest
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count


@ATTACKS.register("optimal_shift")
@dataclass(frozen=True, kw_only=True)
class OptimalShift(InformedAttack):
    """`shift`, with a search for `z` in each round, on a copy of the job's rule and its state.

    Against a rule with state, the attackers try each `z` by giving the copy the same updates for `horizon` rounds, and
    judge it by the last result. So the search sees what a strength will cost them once the rule has remembered it.

    Source: this project.
    """

    horizon: Count = 3

    def forge(self, view: View) -> Tensor:
        return strongest(view, lambda z, own, std: own - z * std, view.allies, view.std, horizon=self.horizon)
