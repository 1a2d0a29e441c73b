from dataclasses import dataclass

import torch

from quorumsgd.messages import Tensors
from quorumsgd.methods.base import Job, Method, Question, Replies, RoundContext, Site
from quorumsgd.methods.sam import perturbed
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import NonNegative, Share
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait

PERTURBED, AHEAD = "perturbed", "ahead"


@METHODS.register("sampa")
@dataclass(frozen=True, kw_only=True)
class Sampa(Method):
    """`sam` with the uphill direction taken from the previous step, so that both gradients can be computed at once.
    `lambda` mixes the two gradients.
    """

    rho: NonNegative = 0.1
    lambda_: Share = 0.2
    pairs: bool = False

    traits = Method.traits.changed(offers=(Trait.REPEATABLE, Trait.ONE_POINT))

    @property
    def ranks_per_shard(self) -> int:
        return 2 if self.pairs else 1

    def forms(self, job: Job) -> dict[str, Form]:
        if self.pairs:
            return {PERTURBED: job.gradient_form(PERTURBED, buffers=False), AHEAD: job.gradient_form(AHEAD)}
        segments = dict.fromkeys((PERTURBED, AHEAD), job.initial.size)
        return {"both": Form(segments, tuple(segments), job.initial.buffer_lengths)}

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        uphill = ahead = model = context.learner.snapshot()
        if "gradient" in context.state:
            last = context.state["gradient"].to(context.learner.device)
            uphill = model | {"parameters": perturbed(model["parameters"], last, self.rho)}
            ahead = model | {"parameters": context.optimizer.preview(last, step, context.job.config.seed)}
        at_uphill, at_ahead = self._ask(context, step, uphill, ahead)
        gradient = context.aggregate(at_ahead, step, AHEAD)
        context.update(torch.lerp(context.aggregate(at_uphill, step, PERTURBED), gradient, self.lambda_), step)
        context.state["gradient"] = gradient
        context.learner.load(at_ahead.median_tensors())
        return {"loss": at_ahead.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        """The perturbed point meets the batch of the step before, which gave its direction."""
        if task.op == PERTURBED:
            return site.gradient(task.tensors, task.step - 1).result(buffers=False)
        if task.op == AHEAD:
            return site.gradient(task.tensors, task.step).result()
        uphill = {**task.tensors, "parameters": task.tensors["parameters.perturbed"]}
        first, second = site.gradient(uphill, task.step - 1), site.gradient(task.tensors, task.step)
        return second._replace(row=torch.cat([first.row, second.row]), finite=first.finite and second.finite).result()

    def _ask(self, context: RoundContext, step: int, uphill: Tensors, ahead: Tensors) -> tuple[Replies, Replies]:
        if not self.pairs:
            (both,) = context.ask(step, Question("both", {**ahead, "parameters.perturbed": uphill["parameters"]}))
            return both, both
        ranks = range(context.job.config.workers)
        even, odd = context.ask(
            step, Question(PERTURBED, uphill, ranks=ranks[::2]), Question(AHEAD, ahead, ranks=ranks[1::2])
        )
        return even, odd
