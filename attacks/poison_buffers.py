from dataclasses import dataclass, replace

import torch

from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Message
from quorumsgd.registry import ATTACKS


@ATTACKS.register("poison_buffers")
@dataclass(frozen=True, kw_only=True)
class PoisonBuffers(WireAttack):
    """Sends an honest gradient, and `value` for every BatchNorm statistic, from step `start` on."""

    value: float = 1e6

    def check(self, setting: Setting) -> str | None:
        return None if setting.has_buffers else "the model has no running statistics. Use a model with BatchNorm."

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        forged = {name: torch.full_like(tensor, self.value) for name, tensor in reply.tensors.items() if name != "row"}
        return replace(reply, tensors={**reply.tensors, **forged})
