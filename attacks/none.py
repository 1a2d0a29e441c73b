from quorumsgd.attacks.base import Attack
from quorumsgd.registry import ATTACKS


@ATTACKS.register("none")
class NoAttack(Attack):
    """Every worker is honest."""
