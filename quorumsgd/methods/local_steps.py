"""What `local_sgd` and `diloco` share: an update is a change of the model, and one option is a second optimizer."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from quorumsgd.compute.optimizer import OptimizerFactory
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError
from quorumsgd.messages import ROW, Tensors
from quorumsgd.methods.base import Job, Method, Site
from quorumsgd.registry.options import Count
from quorumsgd.task import Form, Task
from quorumsgd.traits import Trait


@dataclass(frozen=True, kw_only=True)
class LocalSteps(Method):
    local_steps: Count

    traits = Method.traits.changed(needs={Trait.NO_MOMENTUM: "an update is a change of the model, and no gradient"})
    serves_vote = True

    def batches_per_round(self, workers: int) -> int:
        return self.local_steps * self.rows_per_round(workers)

    def forms(self, job: Job) -> dict[str, Form]:
        return {"train": Form({ROW: job.initial.size}, beside=job.initial.buffer_lengths)}

    def root(self, trusted: Site, model: Tensors, step: int) -> Tensor:
        return self.handle(trusted, Task("train", step, trusted.rank, model, trusted.job.rate(step)), {}).tensors[ROW]

    @abstractmethod
    def _resolve_optimizer(self, job: Job) -> tuple[Plugin, OptimizerFactory]: ...

    def _with_optimizer_spelled_out(self, job: Job, option: str) -> Self:
        try:
            plugin, build = self._resolve_optimizer(job)
            build(job.initial.model)
        except InputError as error:
            problem = str(error).replace("optimizer.", f"method.{option}.")
            raise InputError(f"method.{option}: {problem}") from None
        spelled_out: dict[str, Any] = {option: plugin.as_data()}
        return replace(self, **spelled_out)
