from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.rows import Rows
from quorumsgd.attacks.base import InformedAttack, View
from quorumsgd.registry import ATTACKS

Direction = Literal["std", "unit", "sign"]


def unit_push(view: View, direction: Direction) -> Tensor:
    """Return the direction in float64, with length 1 or, if it vanishes, 0."""
    against = view.std if direction == "std" else view.mean
    if direction == "sign":
        against = against.sign()
    return -torch.nn.functional.normalize(against.double(), dim=0, eps=1e-300)


@ATTACKS.register("min_max")
@dataclass(frozen=True, kw_only=True)
class MinMax(InformedAttack):
    """Moves the honest mean until its greatest distance to an honest update equals the greatest between two of them.

    `direction` says which way it moves: against the honest standard deviation (`std`), against the mean (`unit`), or
    against the mean's signs (`sign`). The length of the move is computed exactly, while the authors' code finds it by a
    bounded search.

    Source: Shejwalkar and Houmansadr 2021, [Manipulating the Byzantine: Optimizing Model Poisoning Attacks and Defenses
    for Federated Learning](https://doi.org/10.14722/ndss.2021.24498).
    """

    direction: Direction = "std"

    def forge(self, view: View) -> Tensor:
        push, rows = unit_push(view, self.direction), Rows.of(view.honest, checked=True)
        slack = np.maximum(rows.distances().max() - rows.distances_to(view.mean), 0)
        along = float(view.mean.double() @ push) - rows.dots(push)
        reach = float((np.sqrt(along**2 + slack) - along).min())  # the larger root, for the row that limits it first
        return (view.mean + reach * push).to(view.mean.dtype)
