import torch
from torch import Tensor

from quorumsgd.attacks.base import Attack, View
from quorumsgd.registry import ATTACKS


@ATTACKS.register("nan")
class NotANumber(Attack):
    """Sends NaN in every coordinate."""

    def forge(self, view: View) -> Tensor:
        return torch.full_like(view.gradient, torch.nan)
