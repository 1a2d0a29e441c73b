from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from quorumsgd.compute.optimizer import FlatOptimizer, OptimizerFactory, Schedule, resolve_optimizer
from quorumsgd.config.plugin import Plugin, read_plugin
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Fraction, Job, Question, Replies, RoundContext, Site, by_columns, share_of
from quorumsgd.methods.local_steps import LocalSteps
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import Count, NonNegative, Positive
from quorumsgd.task import Result, State, Task
from quorumsgd.traits import Trait


@METHODS.register("local_sgd", "fedavg")
@dataclass(frozen=True, kw_only=True)
class LocalSgd(LocalSteps):
    """A `fraction` of the workers each take `local_steps` steps, and the server subtracts their aggregated change."""

    local_steps: Count = 4
    fraction: Fraction = 1.0
    server_lr: Positive = 1.0
    proximal: NonNegative = 0.0
    server_optimizer: dict[str, Any] | str | None = None

    defaults = {"worker_momentum": 0}
    traits = LocalSteps.traits.changed(offers=(Trait.REPEATABLE, Trait.ONE_POINT))
    workers_optimize = True

    def settle(self, job: Job) -> Self:
        if self.server_optimizer is None:
            return self
        if self.server_lr != 1:
            raise InputError("method has both server_lr and server_optimizer. Set the rate as server_optimizer.lr.")
        return self._with_optimizer_spelled_out(job, "server_optimizer")

    @property
    def works_by_columns(self) -> bool:
        return super().works_by_columns and self.server_optimizer is None

    def draws_workers(self, workers: int) -> bool:
        return self.rows_per_round(workers) < workers

    def rows_per_round(self, workers: int) -> int:
        return share_of(self.fraction, workers)

    def shards_in(self, job: Job, step: int) -> Sequence[int]:
        return job.drawn_ranks(step)[: self.rows_per_round(job.config.workers)]

    def step_size(self, job: Job) -> Callable[[int], float]:
        if self.server_optimizer is None:
            return lambda step: self.server_lr
        return self._optimizer(job, job.initial.model).rate

    @by_columns
    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        drawn = context.job.drawn_ranks(step)
        count, model = self.rows_per_round(len(drawn)), context.learner.snapshot()
        (replies,) = context.ask(step, Question("train", model, context.job.rate(step), drawn[:count], drawn[count:]))
        self._descend(context, context.aggregate(replies, step), step)
        self._merge_buffers(context, replies)
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        numbers = range((task.step - 1) * self.local_steps + 1, task.step * self.local_steps + 1)
        return site.local_change(task, numbers, self.proximal).result()

    def _merge_buffers(self, context: RoundContext, replies: Replies) -> None:
        context.learner.load(replies.median_tensors())

    def _descend(self, context: RoundContext, change: Tensor, step: int) -> None:
        if self.server_optimizer is None:
            context.subtract(change, self.server_lr)
            return
        optimizer = self._optimizer(context.job, context.learner.model)
        optimizer.load_state_dict(context.state)
        optimizer.apply(change, step, context.job.config.seed)
        context.state = optimizer.state_dict()

    def _optimizer(self, job: Job, model: nn.Module) -> FlatOptimizer:
        return FlatOptimizer(model, self._resolve_optimizer(job)[1], Schedule(lambda _: 1.0))

    def _resolve_optimizer(self, job: Job) -> tuple[Plugin, OptimizerFactory]:
        plugin = read_plugin(self.server_optimizer, "optimizer", "sgd")
        whole_change = {"lr": 1.0} if plugin.is_named("sgd") else {}
        return resolve_optimizer(Plugin(plugin.name, {**whole_change, **plugin.options}), job.config._folders)
