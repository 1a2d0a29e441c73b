"""The search for the strength at which an attack moves the configured rule furthest."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from quorumsgd.aggregators.base import Context
from quorumsgd.attacks.base import View
from quorumsgd.devices import all_finite
from quorumsgd.streams import derive_seed


def strongest(view: View, row_at: Callable[[float], Tensor], horizon: int = 1) -> Tensor:
    """Try the strengths 1/8 to 64, then refine the best in five ever smaller steps. The earlier trial wins a tie."""
    setting, rows = view.setting, view.with_attack_rows()
    f = next((f for f in range(setting.f, -1, -1) if setting.chain.accepts(len(rows), f)), None)
    if f is None:  # too few honest rows came for the rule to run at all
        return row_at(1)
    context = Context(derive_seed(setting.seed, "search", 0, view.step), view.rule_state, view.mean, view.ranks)
    damages: dict[float, float] = {}

    def damage(strength: float) -> float:
        if strength not in damages:
            rows[: view.attackers] = row = row_at(strength)
            moved, later = view.mean, context
            for _ in range(horizon if setting.chain.rule.keeps_state else 1) if all_finite(row) else ():
                result = setting.chain(rows, f, later, checked=True)
                moved, later = result.vector, replace(context, state=result.state)
            damages[strength] = float((moved.double() - view.mean).norm())
        return damages[strength]

    best = max((2.0**exponent for exponent in range(-3, 7)), key=damage)
    for ratio in (2 ** (0.5**halvings) for halvings in range(1, 6)):
        best = max((best, best / ratio, best * ratio), key=damage)
    return row_at(best)
