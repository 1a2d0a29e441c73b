from torch import nn

from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS


@MODELS.register("simplenet")
def simplenet(input_shape: Shape, classes: int) -> nn.Module:
    """One pooled 5 x 5 convolution of 20 channels, and 50 hidden units."""
    channels, height, width = image_shape("simplenet", input_shape, 6)
    return nn.Sequential(
        nn.Conv2d(channels, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20 * (height // 2 - 2) * (width // 2 - 2), 50),
        nn.ReLU(),
        nn.Linear(50, classes),
    )
