from torch import Tensor

from quorumsgd.attacks.base import Attack, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("sign_flip")
class SignFlip(Attack):
    """Sends its own gradient, negated.

    Source: Li et al. 2019, [RSA: Byzantine-Robust Stochastic Aggregation Methods for Distributed Learning from
    Heterogeneous Datasets](https://arxiv.org/abs/1811.03761).
    """

    def forge(self, view: View) -> Tensor:
        return -view.gradient
