from dataclasses import dataclass

from quorumsgd.attacks.base import Attack
from quorumsgd.registry import ATTACKS


@ATTACKS.register("none")
@dataclass(frozen=True, kw_only=True)
class NoAttack(Attack):
    """Every worker is honest."""
