import math

from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Delayed, Message
from quorumsgd.registry import ATTACKS


@ATTACKS.register("silent")
class Silent(WireAttack):
    """Stays connected but never answers, from step `start` on."""

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        return Delayed(reply, math.inf)
