from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Crash, Message
from quorumsgd.registry import ATTACKS


@ATTACKS.register("crash")
class CrashAtOnce(WireAttack):
    """Exits on the request for step `start`, with no reply and no shutdown."""

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        return Crash()
