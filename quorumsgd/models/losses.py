"""Losses: the mean over a batch, from the model's outputs and the targets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quorumsgd.registry import LOSSES
from quorumsgd.registry.options import NonNegative, Share


@LOSSES.register("cross_entropy", task="classification")
def cross_entropy(
    outputs: Tensor,
    targets: Tensor,
    label_smoothing: Share = 0.0,
    weight: list[NonNegative] | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Cross-entropy, for a model that returns logits or log-probabilities. `weight` has a number for each class."""
    weights = None if weight is None else outputs.new_tensor(weight)
    return functional.cross_entropy(
        *_repeatable(outputs, targets), weights, ignore_index=ignore_index, label_smoothing=label_smoothing
    )


@LOSSES.register("nll", task="classification", needs_log_probabilities=True)
def nll(outputs: Tensor, targets: Tensor) -> Tensor:
    """Negative log-likelihood, for a model that ends in log-softmax."""
    return functional.nll_loss(*_repeatable(outputs, targets))


@LOSSES.register("mse", task="regression")
def mse(outputs: Tensor, targets: Tensor) -> Tensor:
    """Mean squared error, for regression."""
    return functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))


@LOSSES.register("l1", "mae", task="regression")
def l1(outputs: Tensor, targets: Tensor) -> Tensor:
    """Mean absolute error, for regression."""
    return functional.l1_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))


@LOSSES.register("model", task="own")
def from_model(outputs: Any) -> Any:
    """For a model that is given the targets and computes its own loss. The model may return the loss alone, under
    the name `loss`, or as the only number in a tuple.
    """
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    if isinstance(outputs, tuple | list) and not hasattr(outputs, "loss"):
        numbers = [part for part in outputs if isinstance(part, Tensor) and not part.ndim]
        return numbers[0] if len(numbers) == 1 else None
    return getattr(outputs, "loss", outputs)


def _repeatable(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA has no deterministic kernel for a label per pixel, so each pixel then becomes a sample."""
    has_label_per_pixel = outputs.ndim > 2 and targets.shape == outputs.shape[:1] + outputs.shape[2:]
    if has_label_per_pixel and outputs.is_cuda and torch.are_deterministic_algorithms_enabled():
        return outputs.movedim(1, -1).flatten(0, -2), targets.flatten()
    return outputs, targets
