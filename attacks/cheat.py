from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import Setting, View
from quorumsgd.attacks.goals import SteeringAttack, unit
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Index, NonNegative

SHARE_OF_TOLERANCE = 0.99


@ATTACKS.register("cheat")
@dataclass(frozen=True, kw_only=True)
class Cheat(SteeringAttack):
    """Made against audits: it lies just within their tolerance in every round, and outright in a short burst.

    The burst lasts `burst` rounds from the step `burst_start`. By default it ends the run, so that training cannot undo
    it. Each row is then a push toward the `goal`, `z` times as long as the longest honest row. The goals are those of
    `edge`. Where the hardware is alike an audit allows no difference, and its first lie is found.

    Source: this project.
    """

    burst_start: Count | None = None
    burst: Index = 10
    z: NonNegative = 3.0

    def check(self, setting: Setting) -> str | None:
        super().check(setting)
        if self.burst_start is not None and self.burst_start > setting.steps:
            return f"its burst starts after the last step. Set attack.burst_start to {setting.steps} or less."
        return None

    def forge(self, view: View) -> Tensor:
        push = unit(self.aim(view))
        start = view.setting.steps - self.burst + 1 if self.burst_start is None else self.burst_start
        if start <= view.step < start + self.burst:
            return push.mul_(self.z * view.honest.norm(dim=1).max())
        slack = SHARE_OF_TOLERANCE * view.setting.audit_tolerance * view.allies.norm(dim=1, keepdim=True)
        return view.allies.addcmul(slack, push)
