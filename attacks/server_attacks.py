"""What a Byzantine server does to the copies of the model that it serves. Its own model stays honest."""

from collections.abc import Callable

import torch
from torch import Tensor

from quorumsgd.hardware.plugin_devices import plugin_generator
from quorumsgd.messages import Tensors, is_model
from quorumsgd.registry import SERVER_ATTACKS
from quorumsgd.registry.options import Share
from quorumsgd.streams import derive_seed


def forged_models(attack: Callable[..., Tensor], seed: int, rank: int, tensors: Tensors, step: int) -> Tensors:
    """Return what the server of this rank serves in place of these tensors."""
    if not (models := {name: tensor for name, tensor in tensors.items() if is_model(name)}):
        return tensors
    device = next(iter(models.values())).device
    with plugin_generator(derive_seed(seed, "server_attack", rank, step), device) as generator:
        forged = {name: attack(model=model, generator=generator) for name, model in models.items()}
    return {**tensors, **{name: model.to(device) for name, model in forged.items()}}


@SERVER_ATTACKS.register("none")
def none(model: Tensor) -> Tensor:
    """Every server is honest."""
    return model


@SERVER_ATTACKS.register("random")
def random(model: Tensor, generator: torch.Generator) -> Tensor:
    """Serves uniform values in [0, 1)."""
    return torch.rand(model.shape, generator=generator, dtype=model.dtype, device=model.device)


@SERVER_ATTACKS.register("reverse")
def reverse(model: Tensor, scale: float = -100.0) -> Tensor:
    """Serves the model times `scale`."""
    return model * scale


@SERVER_ATTACKS.register("drop")
def drop(model: Tensor, generator: torch.Generator, p: Share = 0.3) -> Tensor:
    """Serves the model with each coordinate zeroed with probability `p`."""
    return model.masked_fill(torch.rand(model.shape, generator=generator, device=model.device) < p, 0)
