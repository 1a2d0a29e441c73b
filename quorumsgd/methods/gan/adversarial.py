"""What the GAN methods share: the model, real images in [-1, 1], and the evaluation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from quorumsgd.compute.learner import Learner, flat
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.data.samples import Batch, in_order
from quorumsgd.errors import InputError, cause
from quorumsgd.methods.base import Job, Method, Site
from quorumsgd.methods.gan.sample_quality import frechet_distance, write_grid
from quorumsgd.models.gan import Gan, as_gan, resized
from quorumsgd.registry import MODELS
from quorumsgd.streams import derive_seed, torch_stream, user_stream
from quorumsgd.traits import Trait

CHUNK = 250  # images that an evaluation handles at once


@dataclass(frozen=True, kw_only=True)
class Adversarial(Method):
    eval_samples: Annotated[int, Field(ge=2)] = 1000
    features: str = "pixels"  # or `file.py:attribute`, which returns a network

    defaults = {
        "worker_momentum": 0,
        "model": {"name": "lsgan"},
        "loss": "model",
        "optimizer": {"name": "adam", "lr": 2e-4, "betas": [0.5, 0.999]},
    }
    traits = Method.traits.changed(
        needs={
            Trait.ONE_SERVER: "its workers hold parts of the model's state",
            Trait.NO_MOMENTUM: "an update is no gradient of the same thing as the last one",
            Trait.MODELS_LOSS: "a GAN brings its own criterion",
            Trait.ONE_BATCH: "each batch makes a step of its own",
            Trait.NO_AUTOCAST: "",
            Trait.UNCOMPILED: "",
        },
        lacks={
            Trait.LABELS: "a GAN ignores labels, and has scores of its own",
            Trait.TRUSTED_UPDATE: "the server trains no discriminator",
            Trait.WHOLE_MODEL: "a GAN is two networks",
            Trait.ANY_SIZES: "",
            Trait.WEIGHTS: "a GAN has its own way to combine its workers",
        },
    )
    workers_optimize = True
    loss_score = "frechet"

    def adopt(self, model: nn.Module, model_name: str, method_name: str) -> nn.Module:
        if not all(hasattr(model, part) for part in ("generator", "discriminator", "latent")):
            raise InputError(
                f"method {method_name} trains a GAN, and model {model_name} is none. Set model to lsgan, "
                "dcgan or mlp_gan, or give yours the attributes generator, discriminator and latent."
            )
        try:
            return as_gan(model)
        except Exception as error:
            raise InputError(f"the generator of model {model_name} failed on noise with {cause(error)}") from error

    def settle(self, job: Job) -> Self:
        config, batch = job.config, next(in_order(job.data.test))
        if not isinstance(batch.inputs, Tensor) or batch.inputs.ndim != 4 or batch.size < 2:
            raise InputError(f"method {config.method.name} needs images, two or more of them to test. Change data.")
        if self.features == "pixels":
            return self
        if ":" not in self.features:
            raise InputError(f"method.features cannot be {self.features!r}. It should be pixels or file.py:attribute.")
        settled = replace(self, features=MODELS.find(self.features, "method.features", config._folders).name)
        try:
            _feature_network(settled.features)(real_images(job, job.initial, batch)[:2].float())
        except Exception as error:
            raise InputError(f"method.features failed on two images with {cause(error)}") from error
        return settled

    def notes(self, job: Job) -> dict[str, Any]:
        return {"frechet_features": self.features}

    @torch.no_grad()
    def evaluate(
        self, job: Job, learner: Learner, held_out: Iterator[Batch], step: int, folder: Path | None
    ) -> dict[str, float]:
        gan, noise = gan_of(learner).eval(), torch_stream(job.config.seed, "evaluation")
        counts = [min(CHUNK, self.eval_samples - done) for done in range(0, self.eval_samples, CHUNK)]
        fakes = torch.cat([gan.generate(count, noise).float().cpu() for count in counts])
        if folder is not None:
            write_grid(fakes, folder / "samples" / f"step-{step:08d}.png")
        reals: list[Tensor] = []
        for batch in held_out:
            reals.append(real_images(job, learner, batch).float().cpu())
            if sum(map(len, reals)) >= self.eval_samples:
                break
        network = _feature_network(self.features)
        features = (
            torch.cat([network(part).flatten(1) for part in images.split(CHUNK)])
            for images in (fakes, torch.cat(reals)[: self.eval_samples])
        )
        return {"frechet": frechet_distance(*features)}


def gan_of(learner: Learner) -> Gan:
    assert isinstance(learner.model, Gan)
    return learner.model


def halves(learner: Learner) -> tuple[Learner, Learner]:
    """Return the generator and the discriminator as learners that share this one's tensors."""

    def half(name: str) -> Learner:
        def own(buffers: Iterable[str]) -> tuple[str, ...]:
            return tuple(buffer.removeprefix(f"{name}.") for buffer in buffers if buffer.startswith(f"{name}."))

        model, buffers, statistics = getattr(learner.model, name), own(learner.buffer_names), own(learner.statistics)
        return replace(learner, model=model, buffer_names=buffers, statistics=statistics, constants={}, rebuild=None)

    return half("generator"), half("discriminator")


def real_images(job: Job, learner: Learner, batch: Batch) -> Tensor:
    black, white = job.data.black_and_white
    images = resized((batch.inputs - black) / (white - black).clamp(min=1e-12) * 2 - 1, gan_of(learner).image_shape[1:])
    return learner.on_device(images)  # type: ignore[no-any-return]


def real_batch(site: Site, number: int) -> Tensor:
    return real_images(site.job, site.learner, site.shard.batch(number))


def flat_gradient(output: Tensor, half: Learner, weights: Tensor | None = None) -> Tensor:
    return flat(torch.autograd.grad(output, half.parameters, weights, materialize_grads=True), half.dtype)


def descend(loss: Tensor, half: Learner, optimizer: FlatOptimizer, step: int) -> float:
    optimizer.apply(flat_gradient(loss, half), step)
    return loss.item()


@cache
def _feature_network(name: str) -> Callable[[Tensor], Tensor]:
    if name == "pixels":
        return nn.Identity()
    with user_stream(derive_seed(0, "features")):
        network = MODELS.find(name, "method.features").factory()
    return network.eval() if isinstance(network, nn.Module) else network
