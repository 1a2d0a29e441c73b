from torch import nn

from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS


@MODELS.register("convnet")
def convnet(input_shape: Shape, classes: int) -> nn.Module:
    """Two pooled 5 x 5 convolutions with 10 and 20 channels, 50 hidden units, dropout and log-softmax. On MNIST it
    has 21,840 parameters.
    """
    channels, height, width = image_shape("convnet", input_shape, 16)
    return nn.Sequential(
        nn.Conv2d(channels, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.Dropout2d(),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20 * (height // 4 - 3) * (width // 4 - 3), 50),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(50, classes),
        nn.LogSoftmax(dim=1),
    )
