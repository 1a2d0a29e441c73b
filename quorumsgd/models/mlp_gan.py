import math

from torch import nn

from quorumsgd.models.gan import Gan
from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count


@MODELS.register("mlp_gan")
def mlp_gan(input_shape: Shape, latent: Count = 100, hidden: Count = 128) -> nn.Module:
    """A GAN of two small fully connected networks, for images at their own size."""
    shape = image_shape("mlp_gan", input_shape, 1)
    pixels = math.prod(shape)
    generator = nn.Sequential(
        nn.Linear(latent, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, pixels), nn.Tanh(), nn.Unflatten(1, shape)
    )
    discriminator = nn.Sequential(nn.Flatten(), nn.Linear(pixels, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, 1))
    return Gan(generator, discriminator, latent)
