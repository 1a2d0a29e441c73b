"""Every classifier of torchvision, under its own name. Its `state_dict` is torchvision's, unchanged."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from quorumsgd.errors import InputError, cause, suggest
from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count

Pretrained = Annotated[bool | str, Field(union_mode="left_to_right")]  # so that "false" is false
ONE_SIZE_ONLY = ("vit_", "maxvit_")
WITH_SIDE_HEADS = ("googlenet", "inception_v3")


def _register_all() -> None:
    from torchvision import models

    for name in models.list_models(models):
        MODELS.register(name, without_weights=_factory(name, fetches=False))(_factory(name))


def _factory(name: str, fetches: bool = True) -> Callable[..., nn.Module]:
    def build(
        input_shape: Shape, classes: int, pretrained: Pretrained = False, resize: Count | None = None
    ) -> nn.Module:
        from torchvision import models

        channels, height, width = image_shape(name, input_shape, 1)
        if channels not in (1, 3):
            raise InputError(f"model {name} takes 1 or 3 channels, and the data has {channels}. Use resnet18_small.")
        options = {"aux_logits": False, "init_weights": True, "transform_input": bool(pretrained)}
        model: nn.Module = models.get_model(name, num_classes=classes, **options if name in WITH_SIDE_HEADS else {})
        weights = models.get_model_weights(name)
        if pretrained and fetches:
            _load_pretrained(model, name, weights, "DEFAULT" if pretrained is True else pretrained.upper())
        least = min(each.meta["min_size"][0] for each in weights)
        if resize is None and (min(height, width) < least or name.startswith(ONE_SIZE_ONLY)):
            resize = least
        model.register_forward_pre_hook(partial(_fit_images, side=resize))
        return model

    build.__doc__ = f"Torchvision's {name}, with as many outputs as the data has classes."
    return build


def _fit_images(model: nn.Module, inputs: tuple[Tensor], side: int | None) -> Tensor:
    (images,) = inputs
    if side is not None and images.shape[-2:] != (side, side):
        images = nn.functional.interpolate(images, (side, side), mode="bilinear")
    return images.expand(-1, 3, -1, -1)


def _load_pretrained(model: nn.Module, name: str, weights: Any, version: str) -> None:
    """Load all but the last layer, which is new unless the number of classes is the same."""
    from torchvision import models

    if version not in weights.__members__:
        raise InputError(f"model.pretrained: {name} has no weights {version}. {suggest(version, weights.__members__)}")
    try:
        with redirect_stdout(sys.stderr):
            stored = models.get_model(name, weights=weights[version], progress=False).state_dict()
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot get the weights of {name} ({cause(error)}).\n"
            f"Put {weights[version].url} in {Path(torch.hub.get_dir()) / 'checkpoints'}, or use start_from."
        ) from error
    own = model.state_dict()
    fitting = {key: tensor for key, tensor in stored.items() if key in own and own[key].shape == tensor.shape}
    model.load_state_dict(fitting, strict=False)


MODELS.when_needed(_register_all)
