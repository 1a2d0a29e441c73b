from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("shift")
@dataclass(frozen=True, kw_only=True)
class Shift(InformedAttack):
    """Sends its own gradient minus `z` standard deviations of the honest updates, in each coordinate.

    The push is that of `alie`, but the attackers' updates differ from each other, and change from step to step as
    honest updates do.

    Source: this project.
    """

    z: float = 1.2

    def check(self, setting: Setting) -> str | None:
        return None if self.z else "z is 0, so it sends its honest gradient. Set attack.z, say to 1."

    def forge(self, view: View) -> Tensor:
        return view.allies - self.z * view.std
