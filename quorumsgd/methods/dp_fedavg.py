import importlib.util
import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.aggregators.base import clipping_factors
from quorumsgd.compute.privacy import epsilon
from quorumsgd.compute.secret_draws import secret_normal, secret_uniform
from quorumsgd.errors import InputError, RunError
from quorumsgd.hardware.devices import move
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job, PrivateMethod, Question, RoundContext, Site
from quorumsgd.methods.local_sgd import LocalSgd
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import NonNegative, Positive
from quorumsgd.streams import numpy_stream
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait

USE_CONSTANTS = "Freeze that layer, or use one without running statistics, such as GroupNorm in place of BatchNorm."


@METHODS.register("dp_fedavg")
@dataclass(frozen=True, kw_only=True)
class DpFedAvg(LocalSgd, PrivateMethod):
    """`local_sgd` with differential privacy for each worker: the server clips their changes, and adds noise."""

    clip: Positive = 1.0
    noise: NonNegative = 1.0
    delta: Annotated[float, Field(ge=1e-10, lt=1)] = 1e-5
    secret: bool = True

    defaults = {"worker_momentum": 0, "rule": "average"}
    serves_vote = False
    traits = LocalSgd.traits.changed(
        needs={
            Trait.PLAIN_MEAN: "its epsilon holds only for a sum of clipped updates",
            Trait.ONE_SERVER: "each would add noise of its own, and the workers would see them all",
        },
        lacks={
            Trait.ESTIMATES: "an estimate would carry updates into later rounds, which epsilon does not count",
            Trait.WEIGHTS: "its epsilon holds only if every worker counts alike",
        },
    )

    def settle(self, job: Job) -> Self:
        if job.initial.statistics:
            raise InputError(
                f"method dp_fedavg cannot hide the model's buffers that training changes, such as "
                f"{job.initial.statistics[0]}. {USE_CONSTANTS}"
            )
        if importlib.util.find_spec("prv_accountant") is None:
            raise InputError("method dp_fedavg needs an accountant. Run: pip install 'quorumsgd[privacy]'")
        return super().settle(job)

    def draws_workers(self, workers: int) -> bool:
        return self.fraction < 1

    def forms(self, job: Job) -> dict[str, Form]:
        """A reply has no place for buffers, so the model keeps those that it began with."""
        return {"train": Form({ROW: job.initial.size})}

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        """Each worker is drawn on its own, and nobody stands in for one that fails: the accountant assumes that."""
        job, learner = context.job, context.learner
        drawn, noise = self._draw(job, step)
        (replies,) = context.ask(step, Question("train", learner.snapshot(), job.rate(step), drawn, optional=True))
        total, loss = move(noise, learner.device), math.nan
        if len(replies.ranks):
            total += context.aggregate(replies, step, weights=clipping_factors(replies.rows(ROW).norms(), self.clip))
            loss = replies.median("loss")
        context.count_release()
        self._descend(context, total.div_(self.fraction * job.config.workers).to(learner.dtype), step)
        return {"loss": loss}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        result = super().handle(site, task, state)
        if "buffers" in result.tensors:
            _check_unchanged(site, task.tensors["buffers"], result.tensors["buffers"])
        return result._replace(tensors={ROW: result.tensors[ROW]})

    def privacy(self, rounds: int) -> dict[str, Any]:
        spent = epsilon(self.fraction, self.noise, rounds, self.delta) if self.secret else None
        return {"epsilon": spent, "delta": self.delta, "secret_noise": self.secret}

    def _draw(self, job: Job, step: int) -> tuple[list[int], Tensor]:
        """Return a round's workers and its noise."""
        workers, size, deviation = job.config.workers, job.initial.size, self.noise * self.clip
        if self.secret:
            lots = secret_uniform(workers)
            # In float64, so that only the sum is rounded: the gaps between rounded noises would give the rest away.
            noise = torch.from_numpy(deviation * secret_normal(size))
        else:
            stream = numpy_stream(job.config.seed, "privacy", 0, step)
            lots = stream.random(workers)
            noise = torch.from_numpy(stream.normal(scale=deviation, size=size)).to(job.initial.dtype)
        return np.flatnonzero(lots < self.fraction).tolist(), noise


def _check_unchanged(site: Site, before: Tensor, after: Tensor) -> None:
    """The trial before step 1 sees only a few passes, on other data."""
    before = move(before, after.device)
    if after.equal(before):
        return
    names, buffers = site.learner.buffer_names, dict(site.learner.model.named_buffers())
    differences = after.ne(before).split([buffers[name].numel() for name in names])
    changed = next(name for name, differs in zip(names, differences, strict=True) if differs.any())
    raise RunError(f"training has changed the model's buffer {changed}, which dp_fedavg cannot hide. {USE_CONSTANTS}")
