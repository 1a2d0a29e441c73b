import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from quorumsgd.attacks.base import Attack, Setting, View
from quorumsgd.attacks.goals import unit
from quorumsgd.hardware.devices import move
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, NonNegative, Share
from quorumsgd.streams import torch_stream
from quorumsgd.task import State

BEYOND_CHANCE = NormalDist().inv_cdf(0.99)


@ATTACKS.register("poisonedfl")
@dataclass(frozen=True, kw_only=True)
class PoisonedFL(Attack):
    """Pushes each coordinate in one fixed random direction in every round, knowing only the models that it is sent.

    The attacker works out the last combined update from the model's move and the learning rate, and takes out its own
    last push. The size of what is left in each coordinate sets the size of the next push there. The whole update is
    `scale` times as long as the last combined update. The attacker's first update is zero.

    Every `window` steps, the attacker tests whether the model has moved its way in more coordinates than chance
    explains, at the 1% level. If not, it multiplies the scale by `decay`, unless that would take it below
    `least_scale`.

    The authors' attackers are fake clients that join the honest ones. Here they take the place of workers.

    Source: Xie et al. 2025, [Model Poisoning Attacks to Federated Learning via Multi-Round
    Consistency](https://arxiv.org/abs/2404.15611).
    """

    scale: NonNegative = 8.0
    least_scale: NonNegative = 0.5
    decay: Share = 0.7
    window: Count = 50

    state_rows = 3
    spare_state_bytes = 64

    def check(self, setting: Setting) -> str | None:
        setting.model_facts("poisonedfl")
        return None

    def forge(self, view: View) -> Tensor:
        state, point = view.state, view.parameters()
        bits = torch.randint(2, point.shape, generator=torch_stream(view.setting.seed, "poisonedfl"))
        signs = move(bits * 2 - 1, point.device).to(point.dtype)
        if state:
            self._rescale(state, point, signs, view.step)
            aggregate = _last_aggregate(view, point)
            honest_part = aggregate - aggregate.norm() * unit(move(state["row"], point.device))
            row: Tensor = unit(honest_part.abs()) * signs * (float(state["scale"]) * aggregate.norm())
        else:
            state.update(scale=torch.tensor(self.scale, dtype=torch.float64))
            state.update(tested_point=point.clone(), tested_at=torch.tensor(view.step))
            row = torch.zeros_like(view.gradient)
        state.update(point=point.clone(), step=torch.tensor(view.step), row=row.clone())
        return row

    def _rescale(self, state: State, point: Tensor, signs: Tensor, step: int) -> None:
        if step - int(state["tested_at"]) < self.window:
            return
        descent = move(state["tested_point"], point.device) - point
        descent = descent.where(descent != 0, -point)  # a weight that has not moved counts as a coin toss, by its sign
        its_way = int((descent.sign() == signs).sum())
        is_followed = its_way >= (len(point) + BEYOND_CHANCE * math.sqrt(len(point))) / 2
        if not is_followed and state["scale"] * self.decay >= self.least_scale:
            state["scale"] = state["scale"] * self.decay
        state.update(tested_point=point.clone(), tested_at=torch.tensor(step))


def _last_aggregate(view: View, point: Tensor) -> Tensor:
    """If it has not been asked for some steps, this is their mean."""
    step_size, earlier = view.setting.model_facts("poisonedfl").step_size, int(view.state["step"])
    total_size = step_size(earlier) * (view.step - earlier)
    return (move(view.state["point"], point.device) - point) / total_size if total_size else view.gradient
