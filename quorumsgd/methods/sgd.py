from dataclasses import dataclass

from quorumsgd.methods.base import Method, Question, RoundContext, Site
from quorumsgd.registry import METHODS
from quorumsgd.task import Result, State, Task
from quorumsgd.traits import Trait


@METHODS.register("sgd")
@dataclass(frozen=True, kw_only=True)
class Sgd(Method):
    """Each worker sends the gradient of one batch, and the server steps its optimizer with their aggregate."""

    traits = Method.traits.changed(offers=(Trait.REPEATABLE, Trait.ONE_POINT))
    serves_vote = True

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        (replies,) = context.ask(step, Question("grad", context.learner.snapshot()))
        context.update(context.aggregate(replies, step), step)
        context.learner.load(replies.median_tensors())
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        return site.gradient(task.tensors, task.step).result()
