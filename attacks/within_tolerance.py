from dataclasses import dataclass, replace

from torch import Tensor

from quorumsgd.attacks.base import Setting, View
from quorumsgd.attacks.goals import SteeringAttack, unit
from quorumsgd.compute.rounding import FINGERPRINT, JITTER_MARGIN, jittered
from quorumsgd.messages import Answer, Message
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Positive
from quorumsgd.task import State

CAUTION = 0.9  # the share of its estimate that it dares to use
TRIED_JITTERS = 3


@ATTACKS.register("within_tolerance")
@dataclass(frozen=True, kw_only=True)
class WithinTolerance(SteeringAttack):
    """Designed against audits: adds a push toward the `goal` in every round, too small to tell from rounding.

    When the auditor's hardware differs from the worker's, an audit allows a difference: its tolerance, plus the change
    in the gradient that a few rounding errors in the model would cause. The attacker measures that change on its own
    gradient, and relies on the smallest that it sees, so that no single audit catches it. The option `most` limits the
    push, as a fraction of the gradient's length. The goals are those of `edge`.

    With `other_hardware`, the attacker reports a false fingerprint of its hardware, so that a cluster's server does not
    demand identical bits.

    Source: this project.
    """

    most: Positive = 0.3
    other_hardware: bool = True

    knows_honest = False

    def check(self, setting: Setting) -> str | None:
        setting.model_facts("within_tolerance")
        return super().check(setting)

    def forge(self, view: View) -> Tensor:
        allowed = view.setting.audit_tolerance + JITTER_MARGIN * _least_change_by_jitter(view)
        length = min(CAUTION * allowed, self.most) * float(view.gradient.norm())
        alone = replace(view, honest=view.gradient[None])  # its own row stands in for the honest mean
        return view.gradient + length * unit(self.aim(alone))

    def deliver(self, reply: Message, state: State, setting: Setting) -> Answer:
        if not self.other_hardware:
            return reply
        return replace(reply, values={**reply.values, FINGERPRINT: "other hardware"})


def _least_change_by_jitter(view: View) -> float:
    """As a share of the gradient's length, on the first batch of this step."""
    assert view.site is not None
    first = (view.step - 1) * view.setting.batches_per_step
    batches = view.clean_batches(range(first, first + 1))
    gradient, changes = view.gradient_on(batches), []
    for draw in range(TRIED_JITTERS):
        moved = jittered(view.parameters(), view.site.learner, view.seed + draw)
        changed = replace(view, model={**view.model, "parameters": moved}).gradient_on(batches)
        changes.append(float(((changed - gradient).norm() / gradient.norm()).nan_to_num(0, 0)))
    return min(changes)
