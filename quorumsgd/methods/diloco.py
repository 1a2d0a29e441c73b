import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch

from quorumsgd.compute.chosen_schedule import resolve_schedule
from quorumsgd.compute.fine_tuning import chosen_optimizer
from quorumsgd.compute.learner import Gradient, flat
from quorumsgd.compute.optimizer import FlatOptimizer, OptimizerFactory, Schedule, resolve_optimizer
from quorumsgd.config.plugin import Plugin, read_plugin
from quorumsgd.messages import CUT_SHORT, ROW, prefixed, section
from quorumsgd.methods.base import Job, Question, RoundContext, Site, by_columns
from quorumsgd.methods.local_steps import LocalSteps
from quorumsgd.methods.second_moment import (
    SECOND_MOMENT,
    has_second_moment,
    moment_length,
    moment_of,
    next_moment,
    optimizer_at,
)
from quorumsgd.registry import METHODS, SCHEDULES
from quorumsgd.registry.options import Count, Positive
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait, Traits

SCHEDULE_KEY = "method.inner_schedule"


@METHODS.register("diloco")
@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSteps):
    """Each worker takes `local_steps` steps with its own `inner` optimizer. The server's `optimizer` then takes the
    combined change of their models as its gradient.
    """

    local_steps: Count = 50
    inner: dict[str, Any] | str = "auto"
    inner_schedule: dict[str, Any] | str = "constant"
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
        given = read_plugin(self.inner_schedule, SCHEDULE_KEY, "constant")
        full_name = SCHEDULES.find(given.name, SCHEDULE_KEY, job.config._folders).name
        settled = replace(self, inner_schedule=Plugin(full_name, given.options).as_data())
        settled = settled._with_optimizer_spelled_out(job, "inner")
        settled._schedule(job)  # refuses a bad one before training
        if self.keep_inner_state == "auto":
            return replace(settled, keep_inner_state=not job.config.has_stateless_workers)
        return settled

    def forms(self, job: Job) -> dict[str, Form]:
        beside = dict(job.initial.buffer_lengths)
        if self._shares_moment(job):
            beside[SECOND_MOMENT] = moment_length(job.initial)
        return {"train": Form({ROW: job.initial.size}, beside=beside)}

    def kept_numbers(self, job: Job) -> int:
        return job.initial.numbers_with_optimizer() if self.keep_inner_state else 0

    def own_rates(self, job: Job, done: int) -> dict[str, Iterable[float]]:
        return {"inner_schedule": map(self._schedule(job), range(done * self.local_steps))}

    @by_columns
    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        config = context.job.config
        is_timed = self.cut_short and config.transport != "inprocess"
        seconds = config.deadline / 2 if is_timed else None  # the rest is for the link
        payload, moment = context.learner.snapshot(), context.state.get(SECOND_MOMENT)
        if moment is not None:
            payload[SECOND_MOMENT] = moment.to(torch.bfloat16)  # half the bytes, and the same range
        (replies,) = context.ask(step, Question("train", payload, {"seconds": seconds}))
        context.update(context.aggregate(replies, step), step)
        context.learner.load(replies.median_tensors())
        if self._shares_moment(context.job):
            chain = context.job.chain
            is_plain_mean = chain.rule.is_plain_mean and not chain.before
            context.state = {SECOND_MOMENT: next_moment(moment, replies, is_plain_mean)}
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        """A worker stops before a step that would take it past the time allowed, and sends what it has."""
        learner, allowed, started = site.learner, task.values.get("seconds"), time.monotonic()
        earlier_steps = (task.step - 1) * self.local_steps
        build, schedule = self._resolve_optimizer(site.job)[1], self._schedule(site.job)
        if SECOND_MOMENT in task.tensors:
            optimizer = optimizer_at(task.tensors[SECOND_MOMENT], earlier_steps, learner, build, schedule)
        else:
            optimizer = FlatOptimizer(learner.model, build, schedule)
            optimizer.load_state_dict(section("inner", state))
        learner.load(task.tensors)
        start = flat(learner.parameters, learner.dtype)

        losses: list[float] = []
        for done in range(self.local_steps):
            if done and isinstance(allowed, float) and (time.monotonic() - started) * (done + 1) / done > allowed:
                break
            number = earlier_steps + done + 1
            gradient = site.gradient({}, number)
            optimizer.apply(gradient.row, number, site.shard.dropout_seed(number))
            losses.append(gradient.loss)

        beside = learner.buffers()
        if self.keep_inner_state:
            state |= prefixed("inner", optimizer.state_dict())
        if self._shares_moment(site.job):
            beside[SECOND_MOMENT] = moment_of(optimizer, learner.dtype)
        change = start.sub_(flat(learner.parameters, learner.dtype))
        result = Gradient(change, sum(losses) / len(losses), beside).result()
        if len(losses) < self.local_steps:
            return result._replace(values={**result.values, CUT_SHORT: len(losses)})
        return result

    def _resolve_optimizer(self, job: Job) -> tuple[Plugin, OptimizerFactory]:
        given = read_plugin(self.inner, "optimizer", "auto")
        plugin = chosen_optimizer(given, job.config.model, job.initial.model, from_scratch="adamw")
        return resolve_optimizer(plugin, job.config._folders, self.inner_clip_grad_norm)

    def _shares_moment(self, job: Job) -> bool:
        return not self.keep_inner_state and has_second_moment(self._resolve_optimizer(job)[1], job.initial.model)

    def _schedule(self, job: Job) -> Schedule:
        """It counts the local steps of the whole run."""
        total = job.config.steps * self.local_steps
        if total not in self._schedules:
            plugin = read_plugin(self.inner_schedule, SCHEDULE_KEY, "constant")
            build = self._resolve_optimizer(job)[1]
            self._schedules[total] = resolve_schedule(plugin, SCHEDULE_KEY, total, lambda: build, job.config._folders)
        return self._schedules[total]

    @cached_property
    def _schedules(self) -> dict[int, Schedule]:
        """By their length. One of torch's schedulers would otherwise be replayed from its start in each round."""
        return {}
