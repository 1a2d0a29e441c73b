from dataclasses import dataclass

from torch import Tensor

from quorumsgd.attacks.base import InformedAttack, Setting, View
from quorumsgd.errors import InputError
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Index


@ATTACKS.register("mimic")
@dataclass(frozen=True, kw_only=True)
class Mimic(InformedAttack):
    """Sends a copy of honest update number `target`, or of the last one if there are fewer.

    The attack does most harm on non-IID data. The authors' code has this attack, and also a variant that picks its
    target during a warm-up. That variant is not offered here.

    Source: Karimireddy et al. 2022, [Byzantine-Robust Learning on Heterogeneous Datasets via
    Bucketing](https://arxiv.org/abs/2006.09365).
    """

    target: Index = 0

    def check(self, setting: Setting) -> str | None:
        if self.target >= (honest := setting.workers - setting.attackers):
            raise InputError(f"attack.target is {self.target}, but {honest} workers are honest. Set it below {honest}.")
        return None

    def forge(self, view: View) -> Tensor:
        return view.honest[min(self.target, len(view.honest) - 1)].clone()  # some may not have answered
