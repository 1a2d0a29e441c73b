import time
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from quorumsgd.compute.fine_tuning import chosen_optimizer
from quorumsgd.compute.learner import Gradient, flat
from quorumsgd.compute.optimizer import OptimizerFactory, resolve_optimizer
from quorumsgd.config.plugin import Plugin, read_plugin
from quorumsgd.messages import CUT_SHORT, prefixed, section
from quorumsgd.methods.base import Job, Question, RoundContext, Site
from quorumsgd.methods.local_steps import LocalSteps
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import Count, Positive
from quorumsgd.task import Result, State, Task
from quorumsgd.traits import Trait, Traits


@METHODS.register("diloco")
@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSteps):
    """Each worker takes `local_steps` with its own `inner` optimizer, and `optimizer` steps with their change."""

    local_steps: Count = 50
    inner: dict[str, Any] | str = "auto"
    inner_clip_grad_norm: Positive | None = None
    keep_inner_state: bool | Literal["auto"] = "auto"
    cut_short: bool = False

    defaults = {"worker_momentum": 0, "optimizer": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}}

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        if self.keep_inner_state is True:
            reason = "with keep_inner_state, a reply depends on what the worker has kept from earlier steps"
        elif self.cut_short:
            reason = "with cut_short, a reply depends on the worker's clock"
        else:
            return LocalSteps.traits.changed(offers=(Trait.REPEATABLE,))
        return LocalSteps.traits.changed(lacks={Trait.REPEATABLE: reason})

    def settle(self, job: Job) -> Self:
        settled = self._with_optimizer_spelled_out(job, "inner")
        if self.keep_inner_state == "auto":
            return replace(settled, keep_inner_state=not job.config.has_stateless_workers)
        return settled

    def kept_numbers(self, job: Job) -> int:
        return job.initial.numbers_with_optimizer() if self.keep_inner_state else 0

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
        optimizer = self._optimizer(site.job, learner.model)
        optimizer.load_state_dict(section("inner", state))
        losses: list[float] = []
        for done in range(self.local_steps):
            if done and isinstance(allowed, float) and (time.monotonic() - started) * (done + 1) / done > allowed:
                break
            gradient = site.gradient({}, (task.step - 1) * self.local_steps + done + 1)
            optimizer.apply(gradient.row, task.step)
            losses.append(gradient.loss)
        if self.keep_inner_state:
            state |= prefixed("inner", optimizer.state_dict())
        change = start.sub_(flat(learner.parameters, learner.dtype))
        result = Gradient(change, sum(losses) / len(losses), learner.buffers()).result()
        if len(losses) < self.local_steps:
            return result._replace(values={**result.values, CUT_SHORT: len(losses)})
        return result

    def _resolve_optimizer(self, job: Job) -> tuple[Plugin, OptimizerFactory]:
        given = read_plugin(self.inner, "optimizer", "auto")
        plugin = chosen_optimizer(given, job.config.model, job.initial.model, from_scratch="adamw")
        return resolve_optimizer(plugin, job.config._folders, self.inner_clip_grad_norm)
