from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.attacks.base import View
from quorumsgd.attacks.defence import Defence
from quorumsgd.attacks.goals import SteeringAttack, unit
from quorumsgd.attacks.search import strongest
from quorumsgd.registry import ATTACKS


@ATTACKS.register("edge")
@dataclass(frozen=True, kw_only=True)
class Edge(SteeringAttack):
    """Adds a push toward one `goal` to the honest mean in every round, as strong as the job's rule lets through.

    - The goal `drift` raises every weight.
    - `decay` shrinks the weights.
    - `ascent` reverses the honest mean.
    - `backdoor` teaches the model the trigger of the attack `backdoor`, and reports the same success rate.
    - `pixel_backdoor` teaches that trigger through only the weights that read its pixels.

    Each coordinate of the push is multiplied by the honest updates' standard deviation, raised to `power`. A `power` of
    0 suits a rule that filters by plain distances, and 1 is designed against `scaled_caf` and rules that trim each
    coordinate. In each round, the attackers try strengths on a copy of the job's rule, and take the one that moves the
    result furthest toward the goal. Against `guarded`, they choose a strength for each block.

    Source: this project.
    """

    power: Annotated[float, Field(ge=0, le=4)] = 1.0

    def forge(self, view: View) -> Tensor:
        return hardest_push(view, self.aim(view), self.power)


def hardest_push(view: View, aim: Tensor, power: float = 1.0) -> Tensor:
    direction, blocks = aim * unit(view.std) ** power, Defence(view).blocks
    push = torch.cat([unit(direction[block.columns]) * view.std[block.columns].norm() for block in blocks])
    return strongest(view, lambda z, mean, push: mean + z * push, view.mean, push, along=aim)
