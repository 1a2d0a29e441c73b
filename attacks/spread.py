from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.rows import Rows
from quorumsgd.attacks.base import InformedAttack, View
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count


@ATTACKS.register("spread")
@dataclass(frozen=True, kw_only=True)
class Spread(InformedAttack):
    """Each attacker sends only its own part of the honest mean, negated and as long as the median honest update.

    The coordinates are dealt to the attackers in turn, `block` at a time. The attack is designed against compression: a
    rule that saw only the compressed messages would take such sparse updates for normal ones.

    Source: this project.
    """

    block: Count = 64

    def forge(self, view: View) -> Tensor:
        count, device = view.attackers, view.mean.device
        owners = torch.arange(len(view.mean), device=device) // self.block % count
        rows = torch.where(owners == torch.arange(count, device=device)[:, None], -view.mean, 0)
        length = float(np.median(Rows.of(view.honest, checked=True).norms()))
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
        return (rows * torch.where(norms > 0, length / norms, 0)).to(view.gradient.dtype)
