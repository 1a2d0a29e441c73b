from dataclasses import dataclass, replace

import torch

from quorumsgd.attacks.base import Attack, Setting
from quorumsgd.messages import Answer, Message
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Share
from quorumsgd.task import State


@ATTACKS.register("slow_flip")
@dataclass(frozen=True, kw_only=True)
class SlowFlip(Attack):
    """Sends its own gradient minus `scale` times the running mean of its gradients, which moves by `rate` in a step.

    The attack reverses what the attacker's data would teach in the long run, while its changes from step to step look
    honest. It is designed against `reputation`, and does most harm on non-IID data.

    Source: this project.
    """

    scale: float = 4.0
    rate: Share = 0.003

    state_rows = 1

    def check(self, setting: Setting) -> str | None:
        return None if self.scale and self.rate else "nothing is subtracted. Set attack.scale and attack.rate above 0."

    def deliver(self, reply: Message, state: State, setting: Setting) -> Answer:
        row, key = reply.tensors["row"], f"slow_flip.{reply.op}"
        mean = state[key] = torch.lerp(state[key].to(row.device), row, self.rate) if key in state else self.rate * row
        return replace(reply, tensors={**reply.tensors, "row": row - self.scale * mean})
