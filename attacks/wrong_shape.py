from dataclasses import replace

from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Message
from quorumsgd.registry import ATTACKS


@ATTACKS.register("wrong_shape")
class WrongShape(WireAttack):
    """Sends its gradient without the last coordinate, from step `start` on."""

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        return replace(reply, tensors={**reply.tensors, "row": reply.tensors["row"][:-1].clone()})
