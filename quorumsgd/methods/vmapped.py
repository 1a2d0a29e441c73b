"""Many gradients in one call of `torch.func.vmap`: one for each example, or one for each worker."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quorumsgd.data.samples import Batch, is_plain
from quorumsgd.devices import move
from quorumsgd.messages import Tensors
from quorumsgd.methods.base import Gradient, Site
from quorumsgd.methods.learner import Learner
from quorumsgd.streams import global_stream

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


def example_gradients(learner: Learner, batch: Batch, seed: int) -> tuple[Tensor, float]:
    """Return a row for each example, and the mean loss."""
    with global_stream(seed, learner.device):
        rows, losses, _ = _gradients(learner, Batch(*_each(lambda whole: whole.unsqueeze(1), batch)))
    return rows, losses.mean().item()


@dataclass
class Fleet:
    """The workers of a simulation. The first that is asked for a gradient computes everyone's."""

    sites: list[Site] = field(default_factory=list)
    _ready: dict[int, tuple[Tensor, dict[int, Gradient]]] = field(default_factory=dict)  # by the draw's number

    def gradient(self, rank: int, model: Tensors, number: int) -> Gradient:
        point, left = self._ready.get(number, (None, {}))
        if point is not model["parameters"] or rank not in left:
            left = dict(enumerate(self._compute(model, number)))
            self._ready = {n: kept for n, kept in self._ready.items() if n == number - 1}  # a step may use two draws
            self._ready[number] = model["parameters"], left
        return left.pop(rank)

    def _compute(self, model: Tensors, number: int) -> list[Gradient]:
        learner = self.sites[0].learner
        learner.load(model)
        batches = self._batches(number - 1)
        with global_stream(0, learner.device):
            masks = _OwnMasks(lambda: [site.dropout_seed(number) for site in self.sites], learner.device)
            rows, losses, buffers = _gradients(learner, batches, masks)
        return [
            Gradient(row, loss, {} if buffers is None else {"buffers": buffers[rank]})
            for rank, (row, loss) in enumerate(zip(rows, losses.tolist(), strict=True))
        ]

    def _batches(self, number: int) -> Batch:
        """Stack the workers' batches. Where nothing is drawn or altered, one fetch serves them all."""
        shards = [site.shard for site in self.sites]
        samples = shards[0].samples
        if is_plain(samples) and all(shard.samples is samples and shard.alter is None for shard in shards):
            joined = samples.batch(np.concatenate([shard.batch_indices(number) for shard in shards]))
            return Batch(*(whole.unflatten(0, (len(shards), -1)) for whole in joined))
        return Batch(*_each(lambda *parts: torch.stack(parts), *(shard.batch(number) for shard in shards)))


@dataclass(frozen=True)
class BatchedSite(Site):
    fleet: Fleet

    def gradient(self, model: Tensors, number: int) -> Gradient:
        return self.fleet.gradient(self.rank, model, number)


class _OwnMasks(TorchFunctionMode):
    """Gives each worker the dropout masks that it would have drawn alone."""

    def __init__(self, seeds: Callable[[], list[int]], device: torch.device) -> None:
        super().__init__()
        self._seeds, self._device = seeds, device
        self._generators: list[torch.Generator] = []
        self.worker: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS or not kwargs["training"] or not 0 < kwargs["p"] < 1:
            return func(*args, **kwargs)
        self._generators = self._generators or [torch.Generator(self._device).manual_seed(s) for s in self._seeds()]
        values, keep = args[0], 1 - kwargs["p"]
        shape = values.shape if func is functional.dropout else (*values.shape[:2], *[1] * (values.ndim - 2))
        masks = torch.empty((len(self._generators), *shape), dtype=values.dtype, device=self._device)
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(keep, generator=generator)
        return values * masks.div_(keep)[self.worker][0]


def _gradients(
    learner: Learner, batches: Batch, masks: _OwnMasks | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the flat gradient, the loss and the new buffers for each of a stack of batches."""
    model, count = learner.model, len(batches.targets)
    model.train()
    parameters = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
    buffers = {name: torch.stack([model.get_buffer(name)] * count) for name in learner.buffer_names}

    def loss(parameters: Tensors, buffers: Tensors, inputs: Any, targets: Tensor, place: Tensor) -> Tensor:
        def call(*args: Any, **kwargs: Any) -> Any:
            return functional_call(model, {**parameters, **buffers}, args, kwargs)

        if masks is not None:
            masks.worker = place
        with masks or nullcontext():
            return learner.loss(*learner.forward(Batch(inputs, targets), call))

    each = vmap(grad_and_value(loss), (None, 0, 0, 0, 0), randomness="different" if masks is None else "same")
    places = torch.arange(count, device=learner.device)[:, None]  # an index of one number would not batch
    inputs, targets = learner.on_device(batches)
    gradients, losses = each(parameters, buffers, inputs, targets, places)

    def flat(stacks: Tensors) -> Tensor:
        return torch.cat([stack.reshape(count, -1).to(learner.dtype) for stack in stacks.values()], dim=1)

    return flat(gradients), losses.detach(), move(flat(buffers), "cpu") if buffers else None


def _each(join: Callable[..., Tensor], *nests: Any) -> Any:
    """Apply a function to the matching tensors of some batches."""
    if isinstance(nests[0], Mapping):
        return {key: _each(join, *(nest[key] for nest in nests)) for key in nests[0]}
    if isinstance(nests[0], Sequence):
        return [_each(join, *parts) for parts in zip(*nests, strict=True)]
    return join(*nests)
