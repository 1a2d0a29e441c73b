from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, View
from quorumsgd.attacks.search import strongest
from quorumsgd.registry import ATTACKS


@ATTACKS.register("optimal_alie")
class OptimalAlie(InformedAttack):
    """`alie`, with a search in each round for the `z` that moves the rule's result furthest from the honest mean.

    Source: Allouah et al. 2023, [Fixing by Mixing: A Recipe for Optimal Byzantine ML under
    Heterogeneity](https://arxiv.org/abs/2302.01772).
    """

    def forge(self, view: View) -> Tensor:
        return strongest(view, lambda z, mean, std: mean - z * std, view.mean, view.std)
