from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from quorumsgd.errors import InputError
from quorumsgd.messages import ROW, prefixed, section
from quorumsgd.methods.base import Job, Question, RoundContext, Site
from quorumsgd.methods.gan.adversarial import Adversarial, descend, flat_gradient, gan_of, halves, real_batch
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import Index
from quorumsgd.streams import derive_seed, global_stream, numpy_stream, torch_stream
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait


@METHODS.register("md_gan")
@dataclass(frozen=True, kw_only=True)
class MultiDiscriminatorGan(Adversarial):
    """One generator on the server learns from a discriminator on each worker. `swap_every` says how often the
    workers swap discriminators.
    """

    disc_steps: Index = 12
    swap_every: Index = 0

    traits = Adversarial.traits.changed(lacks={Trait.ESTIMATES: "no model travels, and each update is for new images"})

    def settle(self, job: Job) -> Self:
        config = job.config
        if self.swap_every and (config.f or config.workers < 2):
            why = "would hand an attacker's discriminator to an honest worker" if config.f else "needs two workers"
            raise InputError(f"method.swap_every is {self.swap_every}, but a swap {why}. Set it to 0.")
        return super().settle(job)

    def forms(self, job: Job) -> dict[str, Form]:
        discriminator, pixels = halves(job.initial)[1], gan_of(job.initial).image_shape.numel()
        return {
            "judge": Form({ROW: job.config.batch * pixels}, numbers=("loss", "discriminator_loss")),
            "collect": Form(beside={"parameters": discriminator.size, **discriminator.buffer_lengths}, numbers=()),
            "adopt": Form(numbers=()),
        }

    def kept_numbers(self, job: Job) -> int:
        return halves(job.initial)[1].numbers_with_optimizer()

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        config, gan, (generator, discriminator) = context.job.config, gan_of(context.learner), halves(context.learner)
        noise, buffers = torch_stream(config.seed, "latent", 0, step), generator.buffers()
        try:
            with global_stream(derive_seed(config.seed, "generator", 0, step), generator.device), torch.enable_grad():
                to_learn = gan.train().generate(config.batch, noise).detach()
                to_judge = gan.generate(config.batch, noise)
            fakes = {"to_learn": to_learn, "to_judge": to_judge.detach()}
            (replies,) = context.ask(step, Question("judge", fakes, context.job.rate(step)))
            if self.swap_every and step % self.swap_every == 0:
                self._swap(context, step)
        except BaseException:
            generator.load(buffers)  # generating has moved them, and this step will be made again
            raise
        gradient = flat_gradient(to_judge, generator, context.aggregate(replies, step).view(to_judge.shape))
        context.update(torch.nn.functional.pad(gradient, (0, discriminator.size)), step)
        return {name: replies.median(name) for name in ("loss", "discriminator_loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        if task.op == "judge":
            return self._judge(site, task, state)
        if task.op == "collect":
            return Result(_own_discriminator(site, state))
        for name in prefixed("optimizer", section("optimizer", state)):
            del state[name]
        state |= prefixed("discriminator", task.tensors)
        return Result()

    def _judge(self, site: Site, task: Task, state: State) -> Result:
        gan, discriminator, step = gan_of(site.learner).train(), halves(site.learner)[1], task.step
        discriminator.load(_own_discriminator(site, state))
        optimizer = site.optimizer(discriminator, task, section("optimizer", state))
        to_learn, to_judge = (site.learner.on_device(task.tensors[name]).clone() for name in ("to_learn", "to_judge"))
        own_loss = 0.0
        with global_stream(site.shard.dropout_seed(step), site.learner.device), torch.enable_grad():
            for number in range((step - 1) * self.disc_steps, step * self.disc_steps):
                loss = gan.discriminator_loss(real_batch(site, number), to_learn)
                own_loss += descend(loss, discriminator, optimizer, step) / self.disc_steps
            loss = gan.generator_loss(to_judge.requires_grad_())
            (gradient,) = torch.autograd.grad(loss, to_judge)
        state |= prefixed("discriminator", discriminator.snapshot()) | prefixed("optimizer", optimizer.state_dict())
        return Result({ROW: gradient.flatten()}, {"loss": loss.item(), "discriminator_loss": own_loss})

    def _swap(self, context: RoundContext, step: int) -> None:
        """Pass the discriminators round one seeded cycle, so that none stays in place."""
        (collected,) = context.ask(step, Question("collect"))
        givers = numpy_stream(context.job.config.seed, "swap", 0, step).permutation(collected.ranks)
        names = self.forms(context.job)["collect"].beside
        dealt = {
            int(taker): {name: collected.matrix(name)[giver].clone() for name in names}
            for giver, taker in zip(givers, np.roll(givers, 1), strict=True)
        }
        context.ask(step, Question("adopt", ranks=sorted(dealt), own=dealt, optional=True))


def _own_discriminator(site: Site, state: State) -> State:
    return section("discriminator", state) or halves(site.job.initial)[1].snapshot()
