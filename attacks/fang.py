import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.krum import krum_scores
from quorumsgd.aggregators.rows import Rows
from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.registry import ATTACKS

HALVINGS = 20


@ATTACKS.register("fang")
@dataclass(frozen=True, kw_only=True)
class Fang(InformedAttack):
    """Pushes against the signs of the honest mean, in a way that is designed against Krum or the trimmed mean.

    The variant `krum` halves its push until Krum would pick an attacker. The variant `trimmed_mean` draws each value
    from beyond the most extreme honest value, within a factor `b` of it. `auto` chooses `krum` against the rules
    `krum`, `multi_krum` and `bulyan`, and `trimmed_mean` against all others.

    In the variant `krum`, all attackers send the same update, and the first push that they try is twice as long as the
    longest honest update. The code of FLDetector, which shares authors with this paper, differs: it starts at 1 in each
    coordinate, pushes against the signs of Krum's own pick, and adds a little noise to all updates but one.

    Source: Fang et al. 2020, [Local Model Poisoning Attacks to Byzantine-Robust Federated
    Learning](https://arxiv.org/abs/1911.11815).
    """

    variant: Literal["auto", "krum", "trimmed_mean"] = "auto"
    b: Annotated[float, Field(ge=1)] = 2.0

    def same_for_all(self, setting: Setting) -> bool:
        return self._against_krum(setting)

    def forge(self, view: View) -> Tensor:
        return self._for_krum(view) if self._against_krum(view.setting) else self._for_trimmed_mean(view)

    def _against_krum(self, setting: Setting) -> bool:
        if self.variant == "auto":
            return setting.chain.rule.picks_by_krum_score
        return self.variant == "krum"

    def _for_krum(self, view: View) -> Tensor:
        attackers, honest, signs = view.attackers, Rows.of(view.honest, checked=True), view.mean.sign()
        n = attackers + len(honest)
        distances = np.zeros((n, n))
        distances[attackers:, attackers:] = honest.distances()
        push = 2 * honest.norms().max() / math.sqrt(honest.d)
        for to_honest in _distances_to_halvings(honest, signs, push):
            distances[:attackers, attackers:], distances[attackers:, :attackers] = to_honest, to_honest[:, None]
            if krum_scores(distances, max(1, n - attackers - 2)).argmin() < attackers:
                break
            push /= 2
        return signs * -float(push)

    def _for_trimmed_mean(self, view: View) -> Tensor:
        downward = view.mean > 0
        extreme = torch.where(downward, view.honest.amin(dim=0), view.honest.amax(dim=0))
        beyond = torch.where(downward == (extreme > 0), extreme / self.b, extreme * self.b)
        return extreme.lerp(beyond, view.uniform())


def _distances_to_halvings(honest: Rows, signs: Tensor, push: float) -> Iterator[Floats]:
    """Yield the honest rows' squared distances to the attack's row, as its push is halved again and again."""
    pushes = push / 2.0 ** np.arange(HALVINGS)
    if signs.is_cpu:
        return (honest.distances_to(signs * -each) for each in pushes)
    # Expanding the square rounds otherwise, but waits for a GPU three times in all.
    squares, along, count = honest.distances_to(None), honest.dots(signs), int(signs.count_nonzero())
    return (squares + 2 * each * along + each**2 * count for each in pushes)
