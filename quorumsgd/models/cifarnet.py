from torch import nn

from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS


@MODELS.register("cifarnet", "lenet")
def cifarnet(input_shape: Shape, classes: int) -> nn.Module:
    """LeNet: two pooled 5 x 5 convolutions with 6 and 16 channels, then layers of 120 and 84 hidden units."""
    channels, height, width = image_shape("cifarnet", input_shape, 16)
    return nn.Sequential(
        nn.Conv2d(channels, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * (height // 4 - 3) * (width // 4 - 3), 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, classes),
    )
