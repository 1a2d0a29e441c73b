"""The rule as a server applies it: to each segment on its own, with a trusted row and what it may know of the model."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context
from quorumsgd.aggregators.hidden_memory import ADVICE, has_hidden_memory
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.kernels.threads import kernel_threads
from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.aggregators.rows import Slices
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.hardware.devices import usable_cores
from quorumsgd.ps.momenta import Momenta
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.sizes import Sizes
from quorumsgd.registry.plugin_state import check_state_size
from quorumsgd.task import Counted

log = logging.getLogger("quorumsgd")


def rule_threads() -> AbstractContextManager[None]:
    """All cores, if idle threads sleep. In a user's own process they would spin while the workers compute."""
    do_threads_sleep = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    return kernel_threads(len(usable_cores())) if do_threads_sleep else nullcontext()


@dataclass
class SegmentReducers:
    by_segment: Mapping[str, Reducer]
    momenta: Momenta
    learner: Learner
    trusted_row: Callable[[int], Tensor | None]  # the server's own, for a rule that needs one
    model: ModelFacts | None
    most_state_bytes: int  # since it may have to travel
    resumed_at: int
    sizes: Sizes | None = None  # where a plain mean weighs the workers
    slices: Slices | None = None  # the other shards
    _results: dict[str, Aggregate] = field(default_factory=dict)  # of the round under way

    def reduce(self, replies: Gathered, step: int, segment: str, weights: Floats | None = None) -> Aggregate:
        """Apply the rule, or else take this weighted mean. The result's weights are on the rows of the matrix."""
        if weights is not None:
            return Aggregate(replies.rows(segment).weighted_sum(weights))
        reducer, matrix = self.by_segment[segment], replies.matrix(segment)
        self.momenta.smooth(segment, matrix, replies.ranks, replies.f, self.slices)
        context = self._context(reducer, step, replies)
        result = reducer.reduce(matrix, replies.f, context, replies.places, checked=True)
        check_state_size(result.state, self.most_state_bytes, f"rule {reducer.chain.name}")
        if self.resumed_at and step == self.resumed_at + 1 and reducer.chain.own_stages:
            result = replace(result, vector=result.vector.clone())  # the check calls the rule again
            rows = replies.rows(segment).columns(slice(None))
            if has_hidden_memory(reducer.chain, rows, replies.f, replace(context, ranks=replies.ranks)):
                name = reducer.chain.name
                log.warning(f"rule {name} remembers outside its state, and the resume has lost that. {ADVICE}")
        self._results[segment] = result
        return result

    def commit(self, counted: Counted) -> None:
        while self._results:
            segment, result = self._results.popitem()
            self.by_segment[segment].commit(result)

    def _context(self, reducer: Reducer, step: int, replies: Gathered) -> Context:
        context = replace(reducer.context(step), root=self.trusted_row(step), ranks=replies.owners, slices=self.slices)
        if self.sizes is not None:
            context = replace(context, sizes=self.sizes(replies))
        if self.model is None:
            return context
        return self.model.added_to(context, self.learner.snapshot, lambda: self._scratch)

    @cached_property
    def _scratch(self) -> Learner:
        return self.learner.copy(self.learner.device)
