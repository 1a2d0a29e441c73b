from dataclasses import dataclass

from torch import Tensor

from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job, Question, RoundContext, Site
from quorumsgd.methods.sgd import Sgd
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import NonNegative
from quorumsgd.task import Form, Result, State, Task


@METHODS.register("sam")
@dataclass(frozen=True, kw_only=True)
class Sam(Sgd):
    """Sharpness-aware minimisation: steps with the gradient at a point `rho` uphill. A step takes two exchanges."""

    rho: NonNegative = 0.05

    serves_vote = False

    def forms(self, job: Job) -> dict[str, Form]:
        return {"ascent": job.gradient_form("ascent"), "descent": job.gradient_form(buffers=False)}

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        model = context.learner.snapshot()
        (ascent,) = context.ask(step, Question("ascent", model))
        uphill = perturbed(model["parameters"], context.aggregate(ascent, step, "ascent"), self.rho)
        (descent,) = context.ask(step, Question("descent", model | {"parameters": uphill}))
        context.update(context.aggregate(descent, step, ROW), step)
        context.learner.load(ascent.median_tensors())
        return {"loss": ascent.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        return site.gradient(task.tensors, task.step).result(buffers=task.op == "ascent")


def perturbed(point: Tensor, gradient: Tensor, rho: float) -> Tensor:
    length = float(gradient.double().norm())  # float32 could overflow
    return point + gradient * (rho / (length + 1e-12))
