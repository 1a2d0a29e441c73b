from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import Attack, Setting, View
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Share


@ATTACKS.register("drop")
@dataclass(frozen=True, kw_only=True)
class Drop(Attack):
    """Sends its own gradient, with each coordinate set to zero with probability `p`.

    Source: Almasi et al. 2024, [the code of Flag Aggregator](https://github.com/hamidralmasi/FlagAggregator).
    """

    p: Share = 0.1

    def check(self, setting: Setting) -> str | None:
        return None if self.p else "p is 0, so nothing is dropped. Set attack.p above 0."

    def forge(self, view: View) -> Tensor:
        return view.gradient.masked_fill(view.uniform() < self.p, 0)
