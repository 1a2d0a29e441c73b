from torch import Tensor

from quorumsgd.attacks.base import Attack, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("random")
class Random(Attack):
    """Sends random values that are uniform in [0, 1).

    Source: Almasi et al. 2024, [the code of Flag Aggregator](https://github.com/hamidralmasi/FlagAggregator).
    """

    def forge(self, view: View) -> Tensor:
        return view.uniform()
