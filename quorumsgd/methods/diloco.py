import time
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from quorumsgd.compute.fine_tuning import chosen_optimizer
from quorumsgd.compute.learner import Gradient, flat
from quorumsgd.config.plugin import read_plugin
from quorumsgd.messages import CUT_SHORT, ROW, Tensors, prefixed, section
from quorumsgd.methods.base import Job, Method, Question, RoundContext, Site
from quorumsgd.methods.own_optimizer import OwnOptimizer, errors_under
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import Count, Positive
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait


@METHODS.register("diloco")
@dataclass(frozen=True, kw_only=True)
class DiLoCo(Method):
    """Each worker takes `local_steps` with its own `inner` optimizer, and `optimizer` steps with their change."""

    local_steps: Count = 50
    inner: dict[str, Any] | str = "auto"
    inner_clip_grad_norm: Positive | None = None
    cut_short: bool = False

    defaults = {"worker_momentum": 0, "optimizer": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}}
    traits = Method.traits.changed(needs={Trait.NO_MOMENTUM: "an update is a change of the model, and no gradient"})

    def settle(self, job: Job) -> Self:
        with errors_under("method.inner"):
            return replace(self, inner=self._inner(job).checked(job.initial.model))

    def batches_per_round(self, workers: int) -> int:
        return self.local_steps * workers

    def kept_numbers(self, job: Job) -> int:
        return job.initial.numbers_with_optimizer()

    def forms(self, job: Job) -> dict[str, Form]:
        return {"train": Form({ROW: job.initial.size}, beside=job.initial.buffer_lengths)}

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        config = context.job.config
        is_timed = self.cut_short and config.transport != "inprocess"
        seconds = config.deadline / 2 if is_timed else None  # the rest is for the link
        (replies,) = context.ask(step, Question("train", context.learner.snapshot(), {"seconds": seconds}))
        context.update(context.aggregate(replies, step), step)
        context.learner.load(replies.median_tensors())
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        """A worker stops before a step that would take it past the time allowed, and sends what it has."""
        learner, allowed, started = site.learner, task.values.get("seconds"), time.monotonic()
        learner.load(task.tensors)
        start = flat(learner.parameters, learner.dtype)
        optimizer = self._inner(site.job).build(learner.model)
        optimizer.load_state_dict(section("inner", state))
        losses: list[float] = []
        for done in range(self.local_steps):
            if done and isinstance(allowed, float) and (time.monotonic() - started) * (done + 1) / done > allowed:
                break
            gradient = site.gradient({}, (task.step - 1) * self.local_steps + done + 1)
            optimizer.apply(gradient.row, task.step)
            losses.append(gradient.loss)
        state |= prefixed("inner", optimizer.state_dict())
        change = start.sub_(flat(learner.parameters, learner.dtype))
        result = Gradient(change, sum(losses) / len(losses), learner.buffers()).result()
        if len(losses) < self.local_steps:
            return result._replace(values={**result.values, CUT_SHORT: len(losses)})
        return result

    def root(self, trusted: Site, model: Tensors, step: int) -> Tensor:
        return self.handle(trusted, Task("train", step, trusted.rank, model), {}).tensors[ROW]

    def _inner(self, job: Job) -> OwnOptimizer:
        given = read_plugin(self.inner, "optimizer", "auto")
        plugin = chosen_optimizer(given, job.config.model, job.initial.model, from_scratch="adamw")
        return OwnOptimizer(plugin, job, self.inner_clip_grad_norm)
