from dataclasses import dataclass
from statistics import NormalDist

from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.errors import InputError
from quorumsgd.registry import ATTACKS


@ATTACKS.register("alie", "lie")
@dataclass(frozen=True, kw_only=True)
class ALittleIsEnough(InformedAttack):
    """Sends the honest mean minus `z` standard deviations of the honest updates, in each coordinate.

    With n workers of which f attack, the default `z` is the normal quantile of (n - f - s) / (n - f), where s = n // 2
    + 1 - f. That is 0.21 for n = 15 and f = 3, and it is zero or negative for some small f. If the attackers are a
    majority, they use the `z` for f = n // 2.

    Source: Baruch et al. 2019, [A Little Is Enough: Circumventing Defenses For Distributed
    Learning](https://arxiv.org/abs/1902.06156).
    """

    z: float | None = None

    def strength(self, setting: Setting) -> float:
        if self.z is not None:
            return self.z
        n, f = setting.workers, min(setting.attackers, setting.workers // 2)
        share = (n - n // 2 - 1) / (n - f)
        if not 0 < share < 1:
            raise InputError(
                f"attack alie has no default z for {n} workers and {f} attackers. Set attack.z, say to 1.5."
            )
        return NormalDist().inv_cdf(share)

    def check(self, setting: Setting) -> str | None:
        z = self.strength(setting)
        if z == 0 or z < 0 and self.z is None:
            return f"z is {z:.2f} here, so it sends about the honest mean. Set attack.z, say to 1.5."
        return None

    def forge(self, view: View) -> Tensor:
        return view.mean - self.strength(view.setting) * view.std
