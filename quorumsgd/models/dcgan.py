from torch import nn

from quorumsgd.models.gan import Gan, initialised
from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count


@MODELS.register("dcgan")
def dcgan(input_shape: Shape, latent: Count = 100, width: Count = 64) -> nn.Module:
    """A DCGAN (arXiv 1511.06434) that resizes the data to 32 x 32. The widest layers have 4 x `width`."""
    channels = image_shape("dcgan", input_shape, 1)[0]
    generator: list[nn.Module] = [nn.Linear(latent, 4 * width * 4 * 4, bias=False), nn.Unflatten(1, (4 * width, 4, 4))]
    for before, after in ((4 * width, 2 * width), (2 * width, width), (width, channels)):
        generator += [nn.BatchNorm2d(before), nn.ReLU(), nn.ConvTranspose2d(before, after, 4, 2, 1, bias=False)]
    discriminator: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for before in (width, 2 * width):
        discriminator += [
            nn.Conv2d(before, 2 * before, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * before),
            nn.LeakyReLU(0.2),
        ]
    discriminator += [nn.Flatten(), nn.Linear(4 * width * 4 * 4, 1)]
    return Gan(initialised(nn.Sequential(*generator, nn.Tanh())), initialised(nn.Sequential(*discriminator)), latent)
