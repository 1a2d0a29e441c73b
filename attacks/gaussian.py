from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import Attack, View
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import NonNegative


@ATTACKS.register("gaussian")
@dataclass(frozen=True, kw_only=True)
class Gaussian(Attack):
    """Sends random values from a normal distribution with the given `mean` and `std`.

    Source: Blanchard et al. 2017, Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent; its preprint
    is [Byzantine-Tolerant Machine Learning](https://arxiv.org/abs/1703.02757).
    """

    mean: float = 0.0
    std: NonNegative = 200.0

    def forge(self, view: View) -> Tensor:
        return view.normal() * self.std + self.mean
