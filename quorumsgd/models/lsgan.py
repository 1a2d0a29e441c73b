from torch import nn
from torch.nn import functional

from quorumsgd.models.gan import Gan, initialised
from quorumsgd.models.shapes import Shape, image_shape
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count


@MODELS.register("lsgan")
def lsgan(input_shape: Shape, latent: Count = 100, width: Count = 16) -> nn.Module:
    """A least-squares GAN for 32 x 32 images, to which the data is resized. The widest layers have 8 x `width`."""
    channels, wide = image_shape("lsgan", input_shape, 1)[0], 8 * width
    generator: list[nn.Module] = [nn.Linear(latent, wide * 8 * 8), nn.Unflatten(1, (wide, 8, 8))]
    for out in (wide, wide // 2):
        generator += [
            nn.Upsample(scale_factor=2),
            nn.Conv2d(wide, out, 3, padding=1),
            nn.BatchNorm2d(out),
            nn.LeakyReLU(0.2),
        ]
    generator += [nn.Conv2d(wide // 2, channels, 3, padding=1), nn.Tanh()]
    discriminator: list[nn.Module] = []
    for before, after in zip((channels, width, 2 * width, 4 * width), (width, 2 * width, 4 * width, wide), strict=True):
        norm = [nn.BatchNorm2d(after)] if discriminator else []
        discriminator += [nn.Conv2d(before, after, 3, 2, 1), nn.LeakyReLU(0.2), nn.Dropout2d(0.25), *norm]
    discriminator += [nn.Flatten(), nn.Linear(wide * 2 * 2, 1)]
    networks = (initialised(nn.Sequential(*layers)) for layers in (generator, discriminator))
    return Gan(next(networks), next(networks), latent, functional.mse_loss)
