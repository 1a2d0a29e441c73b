import torch
from torch import Tensor

from quorumsgd.attacks.base import Attack, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("inf")
class Infinity(Attack):
    """Sends +Inf in every coordinate."""

    def forge(self, view: View) -> Tensor:
        return torch.full_like(view.gradient, torch.inf)
