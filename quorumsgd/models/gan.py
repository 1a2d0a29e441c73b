"""A generator and a discriminator as one model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Gan(nn.Module):
    """The generator maps `latent` normal numbers to an image in [-1, 1], and the discriminator scores an image."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        latent: int,
        criterion: Callable[[Tensor, Tensor], Tensor] = functional.binary_cross_entropy_with_logits,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator, self.latent, self.criterion = generator, discriminator, latent, criterion
        with torch.no_grad():
            self.image_shape = self.eval().generate(2, torch.Generator()).shape[1:]

    def forward(self, images: Tensor) -> Tensor:
        """Return the discriminator's loss on these images and as many new fakes."""
        return self.discriminator_loss(resized(images, self.image_shape[1:]), self.generate(len(images)))

    def generate(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        noise = torch.randn(count, self.latent, generator=generator)  # on the CPU, so that every device gets the same
        images: Tensor = self.generator(noise.to(next(self.generator.parameters())))
        return images

    def generator_loss(self, fakes: Tensor) -> Tensor:
        return self._loss(fakes, 1)

    def discriminator_loss(self, reals: Tensor, fakes: Tensor) -> Tensor:
        return (self._loss(reals, 1) + self._loss(fakes.detach(), 0)) / 2

    def _loss(self, images: Tensor, label: float) -> Tensor:
        scores = self.discriminator(images)
        return self.criterion(scores, torch.full_like(scores, label))


def as_gan(model: nn.Module) -> Gan:
    """Take the parts of the user's own."""
    names = ("generator", "discriminator", "latent", "criterion")
    return Gan(**{name: getattr(model, name) for name in names if hasattr(model, name)})


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return images if images.shape[2:] == size else functional.interpolate(images, size, mode="bilinear")


def initialised(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, 0, 0.02)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 1, 0.02)
    return network
