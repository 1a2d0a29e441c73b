from dataclasses import dataclass, replace

from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Message
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count
from quorumsgd.task import State


@ATTACKS.register("stale")
@dataclass(frozen=True, kw_only=True)
class Stale(WireAttack):
    """Sends the gradient that it computed `lag` steps ago, or the oldest that it has, from step `start` on.

    The reply carries the current step's number. With `relabel: false` it carries the old step's number.
    """

    lag: Count = 5
    relabel: bool = True

    @property
    def state_rows(self) -> int:
        return self.lag + 1

    def deliver(self, reply: Message, state: State, setting: Setting) -> Answer:
        prefix = f"stale.{reply.op}."
        state[f"{prefix}{reply.step}"] = reply.tensors["row"].clone()
        steps = sorted(int(name.removeprefix(prefix)) for name in state if name.startswith(prefix))
        while steps[0] < reply.step - self.lag:
            del state[f"{prefix}{steps.pop(0)}"]
        tensors = {**reply.tensors, "row": state[f"{prefix}{steps[0]}"]}
        return replace(reply, step=reply.step if self.relabel else steps[0], tensors=tensors)
