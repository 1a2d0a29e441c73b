import math

from torch import Tensor, nn

from quorumsgd.errors import InputError
from quorumsgd.models.shapes import Shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count


class Features(nn.Module):
    """Flattens each sample, and turns whole numbers into floats."""

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs if inputs.is_floating_point() else inputs.float()).reshape(len(inputs), -1)


@MODELS.register("mlp")
def mlp(input_shape: Shape, classes: int, hidden: Count | list[Count] = 24) -> nn.Module:
    """Fully connected layers with ReLU on the flattened input. `hidden` is one width, or a list of widths."""
    if input_shape is None:
        raise InputError("model mlp takes one tensor, and the data's samples have several parts. Use your own model.")
    layers: list[nn.Module] = [Features()]
    width = math.prod(input_shape)
    for next_width in [hidden] if isinstance(hidden, int) else hidden:
        layers += [nn.Linear(width, next_width), nn.ReLU()]
        width = next_width
    return nn.Sequential(*layers, nn.Linear(width, classes))
