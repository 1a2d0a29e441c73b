"""The workers of a batched simulation. The first that is asked for a row computes everyone's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quorumsgd.compute.batched import as_matrix, stacked_buffers
from quorumsgd.compute.learner import Gradient, Learner, flat
from quorumsgd.compute.optimizer import FlatOptimizer
from quorumsgd.compute.shard_gradients import Computed, ShardGradients
from quorumsgd.data.shard import Shard
from quorumsgd.messages import Tensors
from quorumsgd.task import Task


@dataclass
class Block:
    """Rows that were computed together."""

    point: Tensor
    matrix: Tensor
    untaken: dict[int, Gradient]  # by rank; each row is a view of the matrix
    version: int  # of the matrix, which rises when anyone writes to a row


class Fleet:
    def __init__(
        self,
        learner: Learner,
        shards: Sequence[Shard],
        may_replay: bool = False,
        pooled: Callable[[int], Iterable[int]] | None = None,
    ) -> None:
        """`pooled` gives a step's shards, if anyone may ask for any of them. No fault then changes the rounding."""
        self.learner, self._shards, self._pooled = learner, shards, pooled
        self._gradients = ShardGradients(learner, shards[-1].samples, may_replay)
        self._blocks: dict[int, Block] = {}  # by the number of their first draw
        self.step = 1
        self.asked: Mapping[int, str] = dict.fromkeys(range(len(shards)), "")  # each rank's op
        self.latest: Block | None = None

    def expect(self, step: int, asked: Mapping[int, str]) -> None:
        if self._pooled is None or step != self.step:
            self._blocks = {}
        self.step, self.asked, self.latest = step, asked, None

    def gradient(self, rank: int, model: Tensors, number: int) -> Gradient:
        return self._take(rank, model, number, lambda: self._all_gradients(model, number))

    def local_change(
        self, rank: int, task: Task, numbers: range, proximal: float, optimizer: Callable[[Learner], FlatOptimizer]
    ) -> Gradient:
        """As `Site.local_change`, for an optimizer that treats each number on its own."""
        return self._take(rank, task.tensors, numbers[0], lambda: self._all_changes(task, numbers, proximal, optimizer))

    def _take(self, rank: int, model: Tensors, number: int, compute: Callable[[], Block]) -> Gradient:
        block = self._blocks.get(number)
        if block is None or not self._serves(block, rank, model):
            if "buffers" in model:
                self.learner.load({"buffers": model["buffers"]})
            block = self._blocks[number] = compute()
        self.latest = block
        return block.untaken[rank] if self._pooled else block.untaken.pop(rank)

    def _serves(self, block: Block, rank: int, model: Tensors) -> bool:
        is_altered = self._pooled is not None and block.matrix._version != block.version
        return rank in block.untaken and not is_altered and _is_same(block.point, model["parameters"])

    def _all_gradients(self, model: Tensors, number: int) -> Block:
        """Also for absent workers, since the number of rows could change the rounding."""
        shards = [shard.at(self.step) for shard in self._shards]
        buffers = stacked_buffers(self.learner, len(shards))
        computed = self._gradients(shards, number, self._parameters(model), buffers)
        return self._block(model, range(len(shards)), computed, buffers)

    def _all_changes(
        self, task: Task, numbers: range, proximal: float, new_optimizer: Callable[[Learner], FlatOptimizer]
    ) -> Block:
        learner, model = self.learner, task.tensors
        ranks = sorted(self._pooled(task.step) if self._pooled else self.asked)
        shards, buffers = [self._shards[rank].at(self.step) for rank in ranks], stacked_buffers(learner, len(ranks))
        parameters, sizes = self._stacked.parameters, [each.numel() for each in learner.parameters]
        for stack, own in zip(parameters, starts := self._parameters(model), strict=True):
            stack.data = torch.stack([own] * len(ranks))
        start, optimizer, losses = flat(starts, learner.dtype), new_optimizer(self._stacked), [0.0] * len(ranks)
        for number in numbers:
            rows, latest, *_ = self._gradients(shards, number, parameters, buffers)
            if proximal:
                rows.add_(as_matrix(parameters, learner.dtype).sub_(start), alpha=proximal)
            optimizer.apply_parts(rows.split(sizes, dim=1), self.step)
            losses = [total + loss / len(numbers) for total, loss in zip(losses, latest, strict=True)]
        changes = as_matrix(parameters, learner.dtype).neg_().add_(start)
        return self._block(model, ranks, Computed(changes, losses, changes.sum(dim=1).isfinite().tolist()), buffers)

    def _parameters(self, model: Tensors) -> list[Tensor]:
        own = self.learner.parameters
        return list(map(Tensor.type_as, self.learner.parts_of(model["parameters"], own), own))

    def _block(self, model: Tensors, ranks: Sequence[int], computed: Computed, buffers: Sequence[Tensor]) -> Block:
        matrix, finite = computed.rows, [is_finite or None for is_finite in computed.finite]
        beside = [{"buffers": row} for row in as_matrix(buffers, matrix.dtype)] if buffers else [{}] * len(ranks)
        results = map(
            Gradient, matrix.unbind(), computed.losses, beside, finite, computed.labels or [None] * len(ranks)
        )
        return Block(model["parameters"], matrix, dict(zip(ranks, results, strict=True)), matrix._version)

    @cached_property
    def _stacked(self) -> Learner:
        """A copy whose parameters hold those of all workers. It never computes, and serves to build the optimizer."""
        return self.learner.copy(self.learner.device)


def _is_same(point: Tensor, other: Tensor) -> bool:
    return point is other or point.equal(other)  # under `compress` each worker has decoded a copy of its own
