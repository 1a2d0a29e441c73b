"""A model file's content as it travels to a site: bare bytes, in a layout that the site takes from its own model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quorumsgd.compute.learner import Learner

FINAL_MODEL = "final_model"  # the op. Its tensors are `model`, and with `keep_best` also `best`
KEPT, DECLINED = "kept", "declined"  # the values of a reply


class Parcel:
    """It leaves out the frozen weights, which every process has, and holds a tied one once."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._own = learner.model.state_dict(keep_vars=True)
        tied: dict[int, list[str]] = {}
        for name, value in self._own.items():
            is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad or name in learner.constants
            if isinstance(value, Tensor) and value.numel() and not is_frozen:
                tied.setdefault(id(value), []).append(name)
        self._names = list(tied.values())
        self._sizes = [self._own[name].numel() * self._own[name].itemsize for name, *_ in self._names]

    def packed(self, state: Mapping[str, Any]) -> Tensor:
        return torch.cat([state[name].reshape(-1).view(torch.uint8) for name, *_ in self._names])

    def fits(self, content: Tensor) -> bool:
        return content.dtype == torch.uint8 and content.shape == (sum(self._sizes),)

    def unpacked(self, content: Tensor) -> dict[str, Any]:
        """Return the whole `state_dict`."""
        state = dict(self._learner.model.state_dict())
        for names, piece in zip(self._names, content.split(self._sizes), strict=True):
            like = self._own[names[0]]
            state |= dict.fromkeys(names, piece.clone().view(like.dtype).reshape(like.shape))
        return state
