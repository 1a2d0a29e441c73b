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
    """Designed against audits: lies just within their tolerance in every round, and grossly in one short burst.

    The burst begins at the step `burst_start` and lasts `burst` rounds. By default it comes at the very end of the run,
    so that training cannot undo it. During the burst, each attacker sends a push toward the `goal` that is `z` times as
    long as the longest honest update. The goals are those of `edge`. If the auditor's hardware is like the worker's, an
    audit allows no difference at all, and finds the first lie.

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
