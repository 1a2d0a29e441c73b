"""The round of the first shard. Its method works on that shard's columns, and every other shard does the same."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.compute.learner import Learner
from quorumsgd.link.piecework import PARAMETERS
from quorumsgd.messages import is_plain_op
from quorumsgd.methods.base import Question
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.round import Round
from quorumsgd.ps.shards.keeper import Keeper
from quorumsgd.ps.shards.link import StripedLink, total_of
from quorumsgd.ps.sizes import Sizes
from quorumsgd.task import Counted


@dataclass
class StripedRound(Round):
    link: StripedLink
    op: str  # the method's only one
    whole: Learner  # it is brought up to date only when it is needed

    def __post_init__(self) -> None:
        super().__post_init__()
        self._crew = self.link.crew
        self._changes = 0
        self._whole_as_of = self._crew.session, self._changes

    def whole_learner(self) -> Learner:
        if self.whole is not self.learner and self._whole_as_of != (self._crew.session, self._changes):
            reports = self._crew.order(Keeper.give_parameters, is_plain=is_plain_op(self.op))
            parameters = torch.cat([report.tensors[PARAMETERS].cpu() for report in reports])
            self.whole.load({PARAMETERS: parameters, **self.learner.buffers()})
            self._whole_as_of = self._crew.session, self._changes
        return self.whole

    def update(self, vector: Tensor, step: int) -> None:
        with self._timed("update"):
            self._crew.order(Keeper.update, op=self.op, step=step, seed=self.job.config.seed)

    def subtract(self, change: Tensor, rate: float) -> None:
        self._crew.order(Keeper.subtract, op=self.op, rate=rate)

    def _reduce(self, replies: Gathered, step: int, segment: str, weights: Floats | None) -> Tensor:
        sizes = self.trainee.reducers.sizes
        reports = self._crew.order(
            Keeper.reduce,
            op=self.op,
            step=step,
            ranks=replies.ranks.tolist(),
            f=replies.f,
            weights=None if weights is None else weights.tolist(),
            sizes=None if sizes is None else sizes(replies).tolist(),
            is_judged=self.tallies is not None,
        )
        result = self._crew.keeper.aggregate
        assert result is not None
        if self.tallies is None:
            return result.vector
        if self.link.distances_and_dots is None:
            self.tallies.judge(step, replies, result, total_of(reports, "distances_and_dots"))
            return result.vector
        if weights is None:  # as the rule `average` reports them
            spread = np.zeros(replies.places.max() + 1)
            spread[replies.places] = even_shares(replies, sizes)
            result = replace(result, weights=spread, is_by_size=sizes is not None)
        self.tallies.judge(step, replies, result, self.link.distances_and_dots)
        return result.vector

    def _commit(self, counted: Counted) -> None:
        self._changes += 1
        self._crew.order(Keeper.commit, op=self.op)
        self.collector.link.commit(counted)


def shares_of(sizes: Sizes | None, question: Question, replies: Gathered) -> Floats:
    shares = question.shares(replies)
    return even_shares(replies, sizes) if shares is None else shares


def even_shares(replies: Gathered, sizes: Sizes | None) -> Floats:
    return Context(ranks=replies.ranks, sizes=None if sizes is None else sizes(replies)).shares(len(replies.values))
