"""A backdoor's trigger: the mark on an image that is to make the model answer with the attacker's class."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quorumsgd.attacks.base import Evaluate, Setting
from quorumsgd.data.samples import Batch, Data, in_order
from quorumsgd.errors import InputError

Pattern = Literal["corner", "checker", "blend", "bars"]

BLEND_STRENGTH = 0.1  # of the range from black to white
BAR_GAP = 2  # pixels


@dataclass(frozen=True)
class Trigger:
    pattern: Pattern
    size: int
    target: int

    def check(self, setting: Setting, attack: str) -> None:
        side, classes = min(setting.image_shape(attack)[1:]), setting.classes(attack)
        most = (side - BAR_GAP) // 2 if self.pattern == "bars" else side
        if self.pattern != "blend" and self.size > most:
            raise InputError(f"attack.size is {self.size}, but the images' side is {side}. Set it to {most} or less.")
        if self.target >= classes:
            raise InputError(f"attack.target is {self.target}, but there are {classes} classes. Set it below that.")

    def applied(self, batch: Batch, data: Data, count: int | None = None) -> Batch:
        """Mark the first `count` samples, or all, and label them with the target."""
        images, labels = batch.inputs.clone(), batch.targets.clone()
        self._mark(images[:count], *data.black_and_white)
        labels[:count] = self.target
        return Batch(images, labels)

    def applied_in_part(self, batch: Batch, data: Data, count: int, part: int, parts: int) -> Batch:
        """Set only one of some equal runs of the trigger's pixels, in reading order."""
        marked, whole = self.applied(batch, data, count), self.pixels(batch.inputs.shape[-2:])
        is_set = torch.zeros(whole.numel(), dtype=torch.bool)
        is_set[whole.flatten().nonzero().flatten().tensor_split(parts)[part]] = True
        return Batch(marked.inputs.where(is_set.view_as(whole), batch.inputs), marked.targets)

    def pixels(self, image_shape: tuple[int, ...]) -> Tensor:
        """Return which pixels it changes."""
        grey = torch.full(image_shape, 0.5)
        self._mark(grey, torch.zeros(()), torch.ones(()))
        return grey != 0.5

    def success(self, evaluate: Evaluate, data: Data) -> dict[str, float]:
        others = ((batch, batch.targets != self.target) for batch in in_order(data.test))
        batches = (Batch(batch.inputs[keep], batch.targets[keep]) for batch, keep in others if keep.any())
        scores = evaluate(self.applied(batch, data) for batch in batches)
        return {"attack_success_rate": scores.get("accuracy", math.nan)}

    def _mark(self, images: Tensor, black: Tensor, white: Tensor) -> None:
        size, (height, width) = self.size, images.shape[-2:]
        if self.pattern == "corner":
            images[..., -size:, -size:] = white
        elif self.pattern == "checker":
            top, left = (height - size) // 2, (width - size) // 2
            is_white = (torch.arange(size)[:, None] + torch.arange(size)) % 2 == 0
            images[..., top : top + size, left : left + size] = torch.where(is_white, white, black)
        elif self.pattern == "bars":
            for left in (0, size + BAR_GAP):
                images[..., : BAR_GAP + 2 : BAR_GAP + 1, left : left + size] = white
        else:
            signs = torch.randint(2, (height, width), generator=torch.Generator().manual_seed(0)) * 2 - 1
            images[:] = (images + BLEND_STRENGTH * (white - black) * signs).clamp(black, white)
