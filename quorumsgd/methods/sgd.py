from dataclasses import dataclass, replace
from functools import partial

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.messages import LABELS
from quorumsgd.methods.base import Job, Method, Question, Replies, RoundContext, Site, by_columns
from quorumsgd.registry import METHODS
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait


@METHODS.register("sgd")
@dataclass(frozen=True, kw_only=True)
class Sgd(Method):
    """Each worker sends the gradient of one batch. The server combines the gradients, and steps its optimizer."""

    traits = Method.traits.changed(offers=(Trait.REPEATABLE, Trait.ONE_POINT))
    serves_vote = True

    def forms(self, job: Job) -> dict[str, Form]:
        form = job.gradient_form()
        if _weighs_by_labels(job):
            form = replace(form, numbers=(*form.numbers, LABELS), flaw=_negative_count)
        return {"grad": form}

    @by_columns
    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        question = Question("grad", context.learner.snapshot(), shares=partial(_shares_of_labels, context))
        (replies,) = context.ask(step, question)
        context.update(context.aggregate(replies, step), step)
        context.learner.load(replies.median_tensors())
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        gradient = site.gradient(task.tensors, task.step)
        tensors, values = gradient.result()
        return Result(tensors, {**values, LABELS: gradient.labels} if _weighs_by_labels(site.job) else values)


def _weighs_by_labels(job: Job) -> bool:
    """Under a plain mean of gradients, the workers' batches then count as one. Private sites tell no counts."""
    config, chain = job.config, job.chain
    if not job.initial.counts_labels or not chain.rule.is_plain_mean or chain.before:
        return False
    is_shared = job.data.train is not None or job.data.is_stream
    return is_shared and (config.pools_shards or not config.worker_momentum)


def _shares_of_labels(context: RoundContext, replies: Replies) -> Floats | None:
    """Return None if they are equal."""
    if not _weighs_by_labels(context.job):
        return None
    counts, sizes = replies.numbers(LABELS), context.sizes(replies)
    if counts.min() == counts.max():
        return None
    weights = counts if sizes is None else counts * sizes
    return weights / float(weights.sum())


def _negative_count(result: Result) -> str | None:
    return "it counts fewer than 0 labels" if float(result.values[LABELS] or 0) < 0 else None
