"""The rule as a server calls it: with its state, a trusted row, and what it may know of the model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context
from quorumsgd.aggregators.hidden_memory import ADVICE, has_hidden_memory
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.state import ServerState
from quorumsgd.registry.plugin_state import check_state_size
from quorumsgd.streams import derive_seed

log = logging.getLogger("quorumsgd")


@dataclass(frozen=True)
class ServersRule:
    job: Job
    state: ServerState
    trusted_row: Callable[[int], Tensor | None]  # the server's own, for a rule that needs one
    model: ModelFacts | None
    most_state_bytes: int  # since it may have to travel
    resumed_at: int

    def __call__(self, replies: Gathered, step: int, segment: str) -> Aggregate:
        """The weights are on the rows of the replies' matrix."""
        chain, matrix, places = self.job.chain, replies.matrix(segment), replies.places
        context = replace(self._context(step, segment), ranks=replies.owners)
        result = chain(matrix, replies.f, context, places, checked=True)
        check_state_size(result.state, self.most_state_bytes, f"rule {chain.name}")
        if self.resumed_at and step == self.resumed_at + 1 and chain.own_stages:
            rows, result = replies.rows(segment).columns(slice(None)), replace(result, vector=result.vector.clone())
            if has_hidden_memory(chain, rows, replies.f, replace(context, ranks=replies.ranks)):
                log.warning(f"rule {chain.name} remembers outside its state, and the resume has lost that. {ADVICE}")
        return result

    def _context(self, step: int, segment: str) -> Context:
        seed = derive_seed(self.job.config.seed, "rule" if segment == ROW else f"rule.{segment}", 0, step)
        context = Context(seed, self.state.rules[segment].tensors, self.trusted_row(step), step=step)
        if self.model is None:
            return context
        return self.model.added_to(context, self.state.learner.snapshot, lambda: self._scratch)

    @cached_property
    def _scratch(self) -> Learner:
        return self.state.learner.copy(self.state.learner.device)
