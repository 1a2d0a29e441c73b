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
    """Pushes the honest mean toward one `goal` in every round, as hard as the configured rule lets through.

    The goal `drift` raises every weight, `decay` shrinks the weights, and `ascent` reverses the honest mean.
    `backdoor` teaches the model the trigger of the attack `backdoor`, and reports the same success rate.
    `pixel_backdoor` does so through the weights under the trigger alone.

    Each coordinate of the push is multiplied by the honest rows' standard deviation, raised to `power`: 0 suits a
    filter that goes by plain distances, and 1 is made against `scaled_caf` and rules that trim each coordinate. The
    strength is searched each round on a copy of the configured rule, for the furthest move toward the goal. Against
    `guarded`, each block gets its own strength.

    Source: this project.
    """

    power: Annotated[float, Field(ge=0, le=4)] = 1.0

    def forge(self, view: View) -> Tensor:
        return hardest_push(view, self.aim(view), self.power)


def hardest_push(view: View, aim: Tensor, power: float = 1.0) -> Tensor:
    direction, blocks = aim * unit(view.std) ** power, Defence(view).blocks
    push = torch.cat([unit(direction[block.columns]) * view.std[block.columns].norm() for block in blocks])
    return strongest(view, lambda z, mean, push: mean + z * push, view.mean, push, along=aim)
