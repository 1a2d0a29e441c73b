from quorumsgd.attacks.base import Setting, WireAttack
from quorumsgd.messages import Answer, Crash, Message
from quorumsgd.registry import ATTACKS


@ATTACKS.register("crash")
class CrashAtOnce(WireAttack):
    """Exits when it is asked for step `start`, without a reply and without shutting down cleanly."""

    def misbehave(self, reply: Message, setting: Setting) -> Answer:
        return Crash()
