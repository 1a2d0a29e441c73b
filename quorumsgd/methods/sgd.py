from dataclasses import dataclass

from quorumsgd.messages import Message
from quorumsgd.methods.base import Method, RoundContext, Site
from quorumsgd.registry import METHODS
from quorumsgd.streams import derive_seed


@METHODS.register("sgd")
@dataclass(frozen=True, kw_only=True)
class Sgd(Method):
    """Each worker sends the gradient of one batch, and the server steps its optimizer with their aggregate."""

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        model = context.learner.snapshot()
        replies = context.ask("grad", step, model, {name: len(model[name]) for name in model if name != "parameters"})
        context.update(context.aggregate(replies, step), step)
        context.learner.load(replies.median_tensors())
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, request: Message) -> Message:
        shard, first = site.shard, (request.step - 1) * site.accumulate
        batches = [shard.batch(number) for number in range(first, first + site.accumulate)]
        site.learner.load(request.tensors)
        row, loss = site.learner.gradient(batches, derive_seed(shard.seed, "dropout", shard.rank, request.step))
        return Message(request.op, request.step, {"row": row, **site.learner.buffers()}, {"loss": loss})
