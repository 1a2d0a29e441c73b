import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.rows import Rows
from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("pair")
@dataclass(frozen=True, kw_only=True)
class Pair(InformedAttack):
    """Subtracts one constant from every coordinate of its own gradient. Of several attackers, the last stays honest.

    The push is `z` times as long as the second longest honest update. The attack is designed against `reputation`. That
    rule looks for a group of f updates that lie away from the others, and finds none when only f - 1 do.

    Source: this project.
    """

    z: float = 1.5

    def check(self, setting: Setting) -> str | None:
        return None if self.z else "z is 0, so it sends its honest gradient. Set attack.z, say to 1.5."

    def forge(self, view: View) -> Tensor:
        honest = Rows.of(view.honest, checked=True)
        second_longest = float(np.sort(honest.norms())[-2:][0])
        rows = view.allies.clone()
        ranks = np.arange(len(rows)) if view.ranks is None else view.ranks[: len(rows)]
        liars = int((ranks < view.setting.first + max(1, view.setting.attackers - 1)).sum())
        rows[:liars] -= self.z * second_longest / math.sqrt(honest.d)
        return rows
