"""What attackers that steer the model want of it."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quorumsgd.attacks.base import Evaluate, InformedAttack, Setting, View, only_class
from quorumsgd.attacks.trigger import Pattern, Trigger
from quorumsgd.data.samples import Batch
from quorumsgd.errors import InputError
from quorumsgd.registry.options import Count, Index

BACKDOOR_BATCHES = 3


@dataclass(frozen=True, kw_only=True)
class SteeringAttack(InformedAttack):
    goal: Literal["drift", "ascent", "decay", "backdoor", "pixel_backdoor"] = "drift"
    trigger: Pattern = "corner"
    size: Count = 3
    target: Index = 0

    def check(self, setting: Setting) -> str | None:
        if self.goal not in ("drift", "ascent") and not setting.rows_fit_model:
            raise InputError(
                f"attack.goal {self.goal} needs rows that are updates of one model, and this method has others. "
                "Set it to drift or ascent."
            )
        if self.has_goal:
            self._trigger.check(setting, f"with the goal {self.goal}")
        if self.goal == "pixel_backdoor":
            _pixel_weights(setting)
        return None

    @property
    def has_goal(self) -> bool:
        return self.goal in ("backdoor", "pixel_backdoor")

    def claimed_counts(self, counts: list[int]) -> list[int]:
        return only_class(self.target, counts)

    def measure(self, evaluate: Evaluate, setting: Setting) -> dict[str, float]:
        return self._trigger.success(evaluate, setting.data) if self.has_goal else {}

    def aim(self, view: View) -> Tensor:
        """Return the gradient of what the attackers want to make small."""
        if self.goal == "drift":
            return torch.full_like(view.mean, -1)
        if self.goal == "ascent":
            return -view.mean
        if self.goal == "decay":
            return view.parameters()
        if self.goal == "backdoor":
            return self._backdoor_gradient(view)
        return self._signs_under_trigger(view)

    def _backdoor_gradient(self, view: View) -> Tensor:
        """Raise the target on marked images, less whatever would raise it on clean ones too."""
        clean = _clean_batches(view)
        marked = [self._trigger.applied(batch, view.setting.data) for batch in clean]
        unmarked = [Batch(batch.inputs, torch.full_like(batch.targets, self.target)) for batch in clean]
        return view.gradient_on(marked) - view.gradient_on(unmarked)

    def _signs_under_trigger(self, view: View) -> Tensor:
        """Raise the target on marked images, by the same amount on each weight of a pixel that the trigger sets."""
        data, weights = view.setting.data, _pixel_weights(view.setting)
        gradient = view.gradient_on([self._trigger.applied(batch, data) for batch in _clean_batches(view)])
        is_set = self._trigger.pixels(view.setting.image_shape(self.goal)).flatten().to(gradient.device)
        aim = torch.zeros_like(gradient)
        aim[weights] = (gradient[weights].view(-1, len(is_set)).sign() * is_set).flatten()
        return aim

    @property
    def _trigger(self) -> Trigger:
        return Trigger(self.trigger, self.size, self.target)


def _clean_batches(view: View) -> list[Batch]:
    return view.clean_batches(range(view.step * BACKDOOR_BATCHES, (view.step + 1) * BACKDOOR_BATCHES))


def _pixel_weights(setting: Setting) -> slice:
    """Return where a row has the layer that gives each pixel weights of its own."""
    facts, pixels = setting.model_facts("pixel_backdoor"), math.prod(setting.image_shape("pixel_backdoor"))
    name, shape = next(iter(facts.shapes.items()))
    if shape[1:] != (pixels,):
        raise InputError(
            f"pixel_backdoor needs a model that begins with a linear layer on all {pixels} pixels, but {name} has the "
            f"shape {shape}. Use a model such as mlp, or the attack edge with the goal backdoor."
        )
    return facts.layers[name]


def unit(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0, eps=torch.finfo(vector.dtype).tiny)
