"""Tells a sound rank's overflow in float16, which a `GradScaler` must see, from a fault."""

import gc

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.ddp.ranks import Ranks

EXCUSED_OVERFLOWS = 8  # each halves the scale, so the others' gradients would fit 256 times over by then


def scalers_growth_interval(ranks: Ranks) -> int:
    """Return 0 if no scaler is in use. Nothing leads from a model to its scaler, so all objects are looked through."""
    scalers = [each for each in gc.get_objects() if issubclass(type(each), GradScaler)]
    own = max((each.get_growth_interval() for each in scalers if getattr(each, "_scale", None) is not None), default=0)
    return int(ranks.gather(torch.tensor([own], device=ranks.device)).median())


def overflows_after_a_step(before: Floats, has_overflowed: Floats, growth_interval: int) -> Floats:
    """A scaler doubles its scale once in each interval, which may cause one overflow."""
    return np.clip(before - 1 / growth_interval + has_overflowed, 0, 2 * EXCUSED_OVERFLOWS)
