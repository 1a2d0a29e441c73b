from torch import nn

from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS


@MODELS.register("cnn")
def cnn(input_shape: Shape, classes: int) -> nn.Module:
    """Three pooled blocks of two 3 x 3 convolutions with BatchNorm (32 and 64, 128 and 128, 256 and 256 channels),
    then layers of 1024 and 512 hidden units.
    """
    channels, height, width = image_shape("cnn", input_shape, 8)
    layers: list[nn.Module] = []
    for first, second in ((32, 64), (128, 128), (256, 256)):
        layers += [nn.Conv2d(channels, first, 3, padding=1), nn.BatchNorm2d(first), nn.ReLU()]
        layers += [nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        channels = second
    layers += [nn.Flatten(), nn.Linear(channels * (height // 8) * (width // 8), 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, classes))
