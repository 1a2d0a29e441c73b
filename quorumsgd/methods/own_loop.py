from dataclasses import dataclass, replace
from typing import ClassVar

from quorumsgd.errors import RunError
from quorumsgd.methods.base import Job, Replies, RoundContext, Site
from quorumsgd.methods.local_sgd import LocalSgd
from quorumsgd.registry import METHODS
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait

_NEED_SAMPLES = (Trait.REPEATABLE, Trait.TRUSTED_UPDATE, Trait.SERVER_DATA, Trait.LABELS, Trait.DRAWS_BY_CLASS)


@METHODS.register("own_loop")
@dataclass(frozen=True, kw_only=True)
class OwnLoops(LocalSgd):
    """Each site trains with its own code, by `quorumsgd.join`, and the server subtracts their aggregated change."""

    # These two options of `local_sgd` are up to each site's code.
    local_steps: ClassVar[int] = 1  # type: ignore[misc]
    proximal: ClassVar[float] = 0.0  # type: ignore[misc]

    defaults = {"worker_momentum": 0, "data": "none", "eval_every": 1, "checkpoint_every": 1}
    traits = LocalSgd.traits.changed(lacks=dict.fromkeys(_NEED_SAMPLES, "each site trains with its own code and data"))
    is_joined = True

    def forms(self, job: Job) -> dict[str, Form]:
        return {op: replace(form, numbers=()) for op, form in super().forms(job).items()}  # `train` may tell no loss

    def handle(self, site: Site, task: Task, state: State) -> Result:
        raise RunError("only a site's own loop can answer")

    def _merge_buffers(self, context: RoundContext, replies: Replies) -> None:
        """Their mean, as in FedAvg. With f above 0, it leaves out the f highest and the f lowest values."""
        if not context.learner.buffer_names:
            return
        rows, sizes = replies.rows("buffers"), context.sizes(replies)
        trimmed = min(context.job.config.rule_f, (len(rows) - 1) // 2)
        if sizes is None or trimmed:
            mean = rows.rank_mean(trimmed, len(rows) - trimmed)
        else:
            mean = rows.weighted_sum(sizes / sizes.sum())
        counts = [buffer.numel() for buffer in context.learner.buffer_tensors()]
        for part, buffer in zip(mean.split(counts), context.learner.buffer_tensors(), strict=True):
            if not buffer.is_floating_point():  # or a count of 8 could become 7.9999, and then 7
                part.round_()
        context.learner.load({"buffers": mean})
