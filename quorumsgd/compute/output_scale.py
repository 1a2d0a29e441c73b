"""A last layer whose weights are trained in units of the targets' spread, and are saved in the targets' own.

The model's outputs stay in the targets' units, so the loss and the metrics need not know of it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class OutputScale:
    layer: str
    mean: tuple[float, ...]  # one for all of the layer's outputs, or one for each
    std: tuple[float, ...]
    loss_unit: float  # the loss of an error of one `std`, by which every gradient is divided

    def attach(self, model: nn.Module) -> nn.Module:
        layer = model.get_submodule(self.layer)
        layer.register_forward_hook(self._scale_output)
        layer.register_state_dict_post_hook(partial(self._fold))  # torch sets an attribute, which no method takes
        layer.register_load_state_dict_pre_hook(self._unfold)
        return model

    def _scale_output(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        output = output.to(torch.promote_types(output.dtype, torch.float32))  # half precision cannot hold a price
        mean, std = self._like(output)
        zero = output - output.detach()  # it carries the gradient, at a scale of its own
        return output.detach() * std + mean + zero * (std / self.loss_unit)

    def _fold(self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        weight, bias = state[f"{prefix}weight"], state[f"{prefix}bias"]
        if not isinstance(weight, nn.Parameter):  # as `keep_vars` asks for the parameters themselves
            mean, std = self._like(weight)
            state[f"{prefix}weight"], state[f"{prefix}bias"] = weight * _by_row(std, weight), bias * std + mean

    def _unfold(self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        weight, bias = state[f"{prefix}weight"], state[f"{prefix}bias"]
        mean, std = self._like(weight)
        state[f"{prefix}weight"], state[f"{prefix}bias"] = weight / _by_row(std, weight), (bias - mean) / std

    def _like(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = torch.tensor([self.mean, self.std], dtype=tensor.dtype, device=tensor.device)
        return mean, std


def _by_row(factors: Tensor, weight: Tensor) -> Tensor:
    return factors.view(-1, *[1] * (weight.ndim - 1))
