"""What attackers that steer the model want of it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quorumsgd.attacks.base import Evaluate, InformedAttack, Setting, View
from quorumsgd.attacks.trigger import Pattern, Trigger
from quorumsgd.data.samples import Batch
from quorumsgd.errors import InputError
from quorumsgd.registry.options import Count, Index

BACKDOOR_BATCHES = 3


@dataclass(frozen=True, kw_only=True)
class SteeringAttack(InformedAttack):
    goal: Literal["drift", "ascent", "decay", "backdoor"] = "drift"
    trigger: Pattern = "corner"
    size: Count = 3
    target: Index = 0

    def check(self, setting: Setting) -> str | None:
        if self.goal in ("decay", "backdoor") and not setting.rows_fit_model:
            raise InputError(
                f"attack.goal {self.goal} needs rows that are updates of one model, and this method has others. "
                "Set it to drift or ascent."
            )
        if self.goal == "backdoor":
            self._trigger.check(setting, "with the goal backdoor")
        return None

    @property
    def has_goal(self) -> bool:
        return self.goal == "backdoor"

    def measure(self, evaluate: Evaluate, setting: Setting) -> dict[str, float]:
        return self._trigger.success(evaluate, setting.data) if self.has_goal else {}

    def aim(self, view: View) -> Tensor:
        """Return the gradient of what the attackers want to make small."""
        if self.goal == "drift":
            return torch.full_like(view.mean, -1)
        if self.goal == "ascent":
            return -view.mean
        return view.parameters() if self.goal == "decay" else self._backdoor_gradient(view)

    def _backdoor_gradient(self, view: View) -> Tensor:
        """Raise the target on marked images, less whatever would raise it on clean ones too."""
        clean = view.clean_batches(range(view.step * BACKDOOR_BATCHES, (view.step + 1) * BACKDOOR_BATCHES))
        marked = [self._trigger.applied(batch, view.setting.data) for batch in clean]
        unmarked = [Batch(batch.inputs, torch.full_like(batch.targets, self.target)) for batch in clean]
        return view.gradient_on(marked) - view.gradient_on(unmarked)

    @property
    def _trigger(self) -> Trigger:
        return Trigger(self.trigger, self.size, self.target)


def unit(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0, eps=torch.finfo(vector.dtype).tiny)
