from torch import nn

from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS


@MODELS.register("resnet18_small", "small_resnet18", "cifar_resnet18")
def resnet18_small(input_shape: Shape, classes: int) -> nn.Module:
    """ResNet-18 for small images such as CIFAR's: torchvision's, with a 3 x 3 stem of stride 1 and no first pooling."""
    from torchvision.models import resnet18

    channels, _, _ = image_shape("resnet18_small", input_shape, 1)
    model: nn.Module = resnet18(num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
    return model
