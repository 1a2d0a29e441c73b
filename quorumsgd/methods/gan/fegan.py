from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.compute.learner import flat
from quorumsgd.errors import InputError
from quorumsgd.messages import ROW, prefixed, section
from quorumsgd.methods.base import Fraction, Job, Question, RoundContext, Site, share_of
from quorumsgd.methods.gan.adversarial import Adversarial, descend, gan_of, halves, real_batch
from quorumsgd.methods.gan.class_balance import Ledger, flaw_in_counts, kl_weights
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import Count, Share
from quorumsgd.streams import global_stream, numpy_stream
from quorumsgd.task import Form, Result, State, Task

NETWORKS = ("generator", "discriminator")


@METHODS.register("fegan")
@dataclass(frozen=True, kw_only=True)
class FederatedGan(Adversarial):
    """Each chosen worker trains a whole GAN for `local_steps` steps. The server merges the GANs, with weights that
    depend on which classes each worker holds.
    """

    local_steps: Count = 30
    fraction: Fraction = 1.0
    sampling: Literal["auto", "balanced", "random"] = "auto"
    weighting: Literal["auto", "kl", "kl_reference", "uniform"] = "auto"
    weak_fraction: Share = 0.0

    def rows_per_round(self, workers: int) -> int:
        return share_of(self.fraction, workers)

    def settle(self, job: Job) -> Self:
        trusting = job.chain.rule.is_plain_mean and not job.chain.before
        sampling, weighting = self.sampling, self.weighting
        if sampling == "auto":
            sampling = "balanced" if trusting else "random"
        if weighting == "auto":
            weighting = "kl" if trusting else "uniform"
        if weighting != "uniform" and not trusting:
            raise InputError(
                f"method.weighting is {weighting}, which takes the place of the rule and trusts each worker's counts. "
                "Set it to uniform, or rule to average."
            )
        settled = replace(super().settle(job), sampling=sampling, weighting=weighting)
        if settled._needs_counts and job.data.classes is None:
            raise InputError(
                "fegan's balanced sampling and KL weights go by class, and the data has none. "
                "Set method.sampling to random and method.weighting to uniform."
            )
        return settled

    def forms(self, job: Job) -> dict[str, Form]:
        segments = {name: half.size for name, half in zip(NETWORKS, halves(job.initial), strict=True)}
        return {
            "train": Form(segments, beside=job.initial.buffer_lengths, numbers=("loss", "discriminator_loss")),
            "counts": Form(beside={"counts": job.data.classes or 0}, numbers=(), flaw=flaw_in_counts),
        }

    def kept_numbers(self, job: Job) -> int:
        return job.initial.numbers_with_optimizer()

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        ledger = self._ledger(context, step)
        count, model = self.rows_per_round(context.job.config.workers), context.learner.snapshot()
        ranks = self._picks_first(context, step, ledger, count)
        (replies,) = context.ask(step, Question("train", model, context.job.rate(step), ranks[:count], ranks[count:]))
        weights: Floats | None = None
        if self.weighting != "uniform":
            weights = kl_weights(ledger.counts, replies.ranks, sign=-1 if self.weighting == "kl" else 1)
        context.learner.subtract(torch.cat([context.aggregate(replies, step, name, weights) for name in NETWORKS]))
        context.learner.load(replies.median_tensors())
        context.state = ledger.as_state() if self._needs_counts else {}
        return {name: replies.median(name) for name in ("loss", "discriminator_loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        if task.op == "train":
            return self._train(site, task, state)
        labels = site.shard.samples.labels
        assert labels is not None
        counts = np.bincount(labels[site.shard.indices], minlength=site.job.data.classes or 0)
        return Result({"counts": torch.from_numpy(counts).to(site.learner.dtype)})

    @property
    def _needs_counts(self) -> bool:
        return self.sampling == "balanced" or self.weighting != "uniform"

    def _ledger(self, context: RoundContext, step: int) -> Ledger:
        """Return a copy of the ledger. A worker that was away at the start gives its counts when it comes."""
        ledger = Ledger.of(context.state, context.job.config.workers, context.job.data.classes or 1)
        unknown = sorted(rank for rank in context.live() if not ledger.counts[rank].any())
        if self._needs_counts and unknown:
            (replies,) = context.ask(step, Question("counts", ranks=unknown, optional=True))
            ledger.counts[replies.ranks] = replies.matrix("counts").cpu().numpy()[replies.ranks]
        return ledger

    def _picks_first(self, context: RoundContext, step: int, ledger: Ledger, count: int) -> list[int]:
        drawn, live = context.job.drawn_ranks(step), context.live()
        picks = ledger.pick(count, live, step) if self.sampling == "balanced" else []
        return picks + sorted((rank for rank in drawn if rank not in picks), key=lambda rank: rank not in live)

    def _steps_of(self, site: Site) -> int:
        config = site.job.config
        drawn = numpy_stream(config.seed, "weak").permutation(config.workers)
        is_weak = site.rank in drawn[: round(self.weak_fraction * config.workers)]
        return max(1, self.local_steps // 2) if is_weak else self.local_steps

    def _train(self, site: Site, task: Task, state: State) -> Result:
        learner, step, config = site.learner, task.step, site.job.config
        learner.load(task.tensors)
        gan, networks, start = gan_of(learner).train(), halves(learner), flat(learner.parameters, learner.dtype)
        optimizers = [
            site.optimizer(half, task, section(name, state)) for name, half in zip(NETWORKS, networks, strict=True)
        ]
        steps, losses = self._steps_of(site), np.zeros(2)
        with global_stream(site.shard.dropout_seed(step), learner.device), torch.enable_grad():
            for done in range(steps):
                reals, fakes = real_batch(site, (step - 1) * self.local_steps + done), gan.generate(config.batch)
                losses[0] += descend(gan.generator_loss(fakes), networks[0], optimizers[0], step) / steps
                losses[1] += descend(gan.discriminator_loss(reals, fakes), networks[1], optimizers[1], step) / steps
        for name, optimizer in zip(NETWORKS, optimizers, strict=True):
            state |= prefixed(name, optimizer.state_dict())
        tensors = {ROW: start.sub_(flat(learner.parameters, learner.dtype)), **learner.buffers()}
        return Result(tensors, {"loss": float(losses[0]), "discriminator_loss": float(losses[1])})
