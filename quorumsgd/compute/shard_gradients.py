"""The gradients of some workers on their own batches, in one call, with the draws that each would make alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

from quorumsgd.compute.batched import Dropout, OwnMasks, Stacks, as_matrix, gradients
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.replay import Replayed
from quorumsgd.data.samples import Batch, Images, Indices, Labelled, Samples, is_plain
from quorumsgd.data.shard import Shard
from quorumsgd.hardware.devices import move
from quorumsgd.streams import global_stream

MOST_BYTES_ON_GPU = 1 << 30


class Computed(NamedTuple):
    """Each part has an entry for each shard, as in a `Gradient`."""

    rows: Tensor
    losses: Sequence[float]
    finite: Sequence[bool]
    labels: Sequence[float | None] | None = None


@dataclass
class ShardGradients:
    learner: Learner
    common: Samples  # which most shards draw from
    may_replay: bool  # whether the model and the loss are known to keep no state in Python

    def __post_init__(self) -> None:
        self._dropouts: list[Dropout] | None = None  # the first call shows which the model has
        self._replayed = Replayed(self._of_tensors)

    def __call__(
        self, shards: Sequence[Shard], number: int, parameters: Sequence[Tensor], buffers: Sequence[Tensor]
    ) -> Computed:
        """Of the draw with this number."""
        learner, batches = self.learner, self._batches(shards, number - 1)
        priors = [shard.log_prior for shard in shards if shard.log_prior is not None]
        stacks = Stacks(parameters, buffers, batches, (), move(torch.stack(priors), learner.device) if priors else None)
        losses, *parts = self._gradients(stacks, shards, number)
        rows = as_matrix(parts, learner.dtype)
        numbers, sums = torch.stack([losses.to(rows.dtype), rows.sum(dim=1)]).tolist()  # one wait for a GPU
        for place, loss in enumerate(numbers):
            if math.isnan(loss) and learner.has_no_label(batches.targets[place]):
                rows[place], numbers[place] = 0, 0.0
        labels = list(map(learner.labels_in, batches.targets.cpu())) if learner.counts_labels else None
        return Computed(rows, numbers, [math.isfinite(total) for total in sums], labels)

    def _gradients(self, stacks: Stacks, shards: Sequence[Shard], number: int) -> Sequence[Tensor]:
        """Return the losses, and then each parameter's gradients."""
        parameters, buffers, batches, _, log_priors = stacks
        is_simple = all(isinstance(part, Tensor) for part in batches) and self.learner.device.type == "cpu"
        if self.may_replay and is_simple and self._dropouts is not None:
            priors = [] if log_priors is None else [log_priors]
            made = self._replayed([*parameters, *buffers, *batches, *self._masks(shards, number), *priors])
            for buffer, value in zip(buffers, made[1 + len(parameters) :], strict=True):
                buffer.copy_(value)
            return made[: 1 + len(parameters)]
        before = [buffer.clone() for buffer in buffers]
        for _ in range(2):
            expected = self._dropouts or []
            losses, parts, self._dropouts = self._masked(stacks._replace(masks=self._masks(shards, number)))
            if self._dropouts == expected:
                return losses, *parts
            for buffer, value in zip(buffers, before, strict=True):
                buffer.copy_(value)
        raise RuntimeError("its dropouts differ from call to call")

    def _of_tensors(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        learner, rest = self.learner, iter(tensors)
        parameters, buffers = [next(rest) for _ in learner.parameters], [next(rest) for _ in learner.buffer_names]
        batches, masks = Batch(next(rest), next(rest)), [next(rest) for _ in self._dropouts or ()]
        losses, parts, _ = self._masked(Stacks(parameters, buffers, batches, masks, next(rest, None)))
        return losses, *parts, *buffers

    def _masked(self, stacks: Stacks) -> tuple[Tensor, list[Tensor], list[Dropout]]:
        dropouts = OwnMasks(self._dropouts or [])
        with global_stream(0, self.learner.device):
            return *gradients(self.learner, stacks, dropouts), dropouts.met

    def _masks(self, shards: Sequence[Shard], number: int) -> list[Tensor]:
        """Return, for each dropout, the masks that the workers would draw alone. Only dropout itself knows them."""
        device, dropouts, drawn = self.learner.device, self._dropouts or [], []
        ones = [torch.ones(dropout.shape, dtype=dropout.dtype, device=device) for dropout in dropouts]
        for shard in shards if ones else ():
            with global_stream(shard.dropout_seed(number), device):
                drawn.append([each.function(one, each.p) for each, one in zip(dropouts, ones, strict=True)])
        return [torch.stack(masks) for masks in zip(*drawn, strict=True)]

    def _batches(self, shards: Sequence[Shard], number: int) -> Batch:
        """Stack the workers' batches. One fetch serves all those in which nothing is drawn or altered."""
        plain = list(takewhile(lambda shard: shard.samples is self.common and shard.alter is None, reversed(shards)))
        plain = plain[::-1] if is_plain(self.common) else []
        stacks = []
        if others := shards[: len(shards) - len(plain)]:
            stacks.append(default_collate([shard.batch(number) for shard in others]))
        if plain:
            joined = self._fetch(np.concatenate([shard.batch_indices(number) for shard in plain]))
            stacks.append(Batch(*(whole.view(len(plain), -1, *whole.shape[1:]) for whole in joined)))
        stacks = self.learner.on_device(stacks)
        return Batch(*(stacks[0] if len(stacks) == 1 else tree_map(lambda *parts: torch.cat(parts), *stacks)))

    def _fetch(self, indices: Indices) -> Batch:
        if self._on_gpu is None:
            return self.common.batch(indices)
        chosen = move(torch.from_numpy(indices), self.learner.device)
        inputs, targets = (whole[chosen] for whole in self._on_gpu)
        return Batch(self.common.pixels.normalise(inputs) if isinstance(self.common, Images) else inputs, targets)

    @cached_property
    def _on_gpu(self) -> Batch | None:
        """A copy of all common samples, if they are small, so that only the numbers of each batch are uploaded."""
        samples, device = self.common, self.learner.device
        assert isinstance(samples, Labelled)
        if device.type == "cpu" or len(samples) * samples.stored(np.arange(1)).nbytes > MOST_BYTES_ON_GPU:
            return None
        return Batch(samples.stored(np.arange(len(samples))).to(device), torch.from_numpy(samples.targets).to(device))
