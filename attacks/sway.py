from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.attacks.edge import Edge
from quorumsgd.attacks.goals import unit
from quorumsgd.attacks.tie import Tie
from quorumsgd.compute.ballots import GUARDED, PLAIN
from quorumsgd.messages import Tensors
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Index, Positive


@ATTACKS.register("sway")
@dataclass(frozen=True, kw_only=True)
class Sway(InformedAttack):
    """Designed against the vote: harms the plain model as much as the honest sites let pass, and votes for it.

    The attackers know every site's held-out samples. Once in `period` steps, they work out how the sites would vote,
    with the veto's margin multiplied by `margin`. Unless a site would veto, they push the plain model toward the
    `goal`, by `z` times the length of the median honest update.

    Unless `spare_guarded` is set, they also attack the guarded model, so that the plain model is compared with a worse
    one. That attack is `tie` with the option `groups` if the goal is `tie`, and otherwise `edge`. In a job without a
    vote, they run only that attack.

    Source: this project.
    """

    goal: Literal["ascent", "decay", "tie"] = "decay"
    groups: tuple[tuple[Index, ...], ...] = ()
    z: Positive = 1.0
    margin: Positive = 0.7
    period: Count = 4
    spare_guarded: bool = False

    spare_state_bytes = 1

    def check(self, setting: Setting) -> str | None:
        return self._against_rule.check(setting)

    def wants_plain(self, is_worse: bool) -> bool:
        return True

    def forge(self, view: View) -> Tensor:
        if view.setting.foresight is None:
            self._seen[GUARDED] = view.model
            return view.allies if self.spare_guarded else self._against_rule.forge(view)
        if GUARDED in self._seen and view.site is not None and (view.step - 1) % self.period == 0:
            models = {GUARDED: self._seen[GUARDED], PLAIN: view.model}
            view.state["is_vetoed"] = torch.tensor(view.setting.foresight(view.site.learner, models, self.margin))
        if view.state.get("is_vetoed"):
            return view.allies
        length: Tensor = self.z * view.honest.norm(dim=1).median()
        return view.mean + length * unit(self._against_rule.aim(view))

    @cached_property
    def _against_rule(self) -> Edge | Tie:
        return Tie(groups=self.groups) if self.goal == "tie" else Edge(goal=self.goal)

    @cached_property
    def _seen(self) -> dict[str, Tensors]:
        """The guarded model of the step under way, whose task always comes first."""
        return {}
