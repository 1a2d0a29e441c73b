import math
from dataclasses import dataclass, replace

from torch import Tensor

from quorumsgd.attacks.base import Attack, Evaluate, Setting, View, only_class
from quorumsgd.attacks.trigger import Pattern, Trigger
from quorumsgd.data.shard import Shard
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Index, Share


@ATTACKS.register("backdoor")
@dataclass(frozen=True, kw_only=True)
class Backdoor(Attack):
    """Puts a trigger on some of its samples, and gives them the label `target`.

    - The `trigger` named `corner` is a white square of side `size` at the bottom right.
    - `checker` is a chessboard of side `size` in the middle.
    - `bars` is four white bars of length `size` at the top left.
    - `blend` moves every pixel up or down by a tenth of its range, in one fixed pattern.

    The trigger goes on the first `fraction` of each batch, after any augmentation. The attacker sends `scale` times its
    gradient.

    Each evaluation reports `attack_success_rate`. That is the fraction of the test samples of other classes that the
    model classifies as `target` once they carry the trigger.

    Source: Gu et al. 2017, [BadNets: Identifying Vulnerabilities in the Machine Learning Model Supply
    Chain](https://arxiv.org/abs/1708.06733); `blend` is after Chen et al. 2017, [Targeted Backdoor Attacks on Deep
    Learning Systems Using Data Poisoning](https://arxiv.org/abs/1712.05526); the scaling is from Bagdasaryan et al.
    2020, [How To Backdoor Federated Learning](https://arxiv.org/abs/1807.00459).
    """

    fraction: Share = 0.5
    size: Count = 3
    target: Index = 0
    scale: float = 1.0
    trigger: Pattern = "corner"

    kind = "data"
    needs_labels = True
    has_goal = True

    def check(self, setting: Setting) -> str | None:
        self._trigger.check(setting, type(self).__name__.lower())
        return None if self.fraction else "fraction is 0, so no sample gets the trigger. Set attack.fraction above 0."

    def claimed_counts(self, counts: list[int]) -> list[int]:
        return only_class(self.target, counts)

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        count = self._marked(shard)
        return replace(shard.without_prior(), alter=lambda batch, *_: self._trigger.applied(batch, setting.data, count))

    def forge(self, view: View) -> Tensor:
        return view.gradient * self.scale

    def measure(self, evaluate: Evaluate, setting: Setting) -> dict[str, float]:
        return self._trigger.success(evaluate, setting.data)

    def _marked(self, shard: Shard) -> int:
        return math.ceil(round(self.fraction * shard.size, 9))  # 0.28 * 25 is a little over 7 in floating point

    @property
    def _trigger(self) -> Trigger:
        return Trigger(self.trigger, self.size, self.target)
