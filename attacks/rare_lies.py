from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.attacks.base import Setting, View
from quorumsgd.attacks.goals import SteeringAttack, unit
from quorumsgd.errors import InputError
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Index, Positive

FIRST_LIE = 2  # a worker's first result is always audited


@ATTACKS.register("rare_lies")
@dataclass(frozen=True, kw_only=True)
class RareLies(SteeringAttack):
    """Designed against audits: is honest in most rounds, and by default tells lies no longer than an honest update.

    The attackers take turns, and each lies once in `period` rounds. A lie is a push toward the `goal` that is `z` times
    as long as the median honest update. The goals are those of `edge`.

    For a burst of lies, set `period: 1` with `start` and `stop`. To place the burst relative to the end of the run, set
    `final_steps`: the attackers then lie only in that many last steps. They stay honest in the last `spared_steps`
    steps, which lets them avoid the end of the run, where every result is audited.

    Source: this project.
    """

    period: Count = 40
    z: Positive = 1.0
    final_steps: Count | None = None
    spared_steps: Index = 0

    def check(self, setting: Setting) -> str | None:
        super().check(setting)
        if self.final_steps is not None and self.spared_steps >= self.final_steps:
            raise InputError(
                f"attack.spared_steps is {self.spared_steps}, which leaves none of the {self.final_steps} final_steps "
                "to lie in. Set it below that."
            )
        if self.spared_steps >= setting.steps:
            return f"it spares every step. Set attack.spared_steps below {setting.steps}."
        return None

    def forge(self, view: View) -> Tensor:
        assert view.ranks is not None
        places = torch.as_tensor(view.ranks[: view.attackers]) - view.setting.first
        turns = FIRST_LIE + places * self.period // view.setting.attackers
        lies = (view.step - turns) % self.period == 0
        if not (self._is_due(view) and lies.any()):
            return view.allies
        push = unit(self.aim(view)) * self.z * view.honest.norm(dim=1).median()
        return torch.where(lies[:, None].to(push.device), push, view.allies)

    def _is_due(self, view: View) -> bool:
        steps_left = view.setting.steps - view.step
        return steps_left >= self.spared_steps and (self.final_steps is None or steps_left < self.final_steps)
