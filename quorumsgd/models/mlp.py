import math

from torch import nn

from quorumsgd.errors import InputError
from quorumsgd.models.shapes import Shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count


@MODELS.register("mlp")
def mlp(input_shape: Shape, classes: int, hidden: Count | list[Count] = 24) -> nn.Module:
    """Fully connected layers with ReLU on the flattened input. `hidden` is one width, or a list of widths."""
    if input_shape is None:
        raise InputError("model mlp takes one tensor, and the data's samples have several parts. Use your own model.")
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(input_shape)
    for next_width in [hidden] if isinstance(hidden, int) else hidden:
        layers += [nn.Linear(width, next_width), nn.ReLU()]
        width = next_width
    return nn.Sequential(*layers, nn.Linear(width, classes))
