from dataclasses import dataclass

from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Delayed, Message
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import NonNegative


@ATTACKS.register("slow")
@dataclass(frozen=True, kw_only=True)
class Slow(WireAttack):
    """Answers honestly but only after `delay` seconds, from step `start` on. The default is twice the deadline."""

    delay: NonNegative | None = None

    def check(self, setting: Setting) -> str | None:
        return "delay is 0. Set attack.delay above 0." if self.delay == 0 else None

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        return Delayed(reply, 2 * setting.deadline if self.delay is None else self.delay)
