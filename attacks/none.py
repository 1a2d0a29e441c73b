from quorumsgd.attacks.base import Attack
from quorumsgd.registry import ATTACKS


@ATTACKS.register("none")
class NoAttack(Attack):
    """Every worker is honest."""

    def wants_plain(self, is_worse: bool) -> None:
        return None
