"""Many gradients in one call of `torch.func.vmap`: one for each example, or one for each worker."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from quorumsgd.compute.learner import Learner
from quorumsgd.data.samples import Batch
from quorumsgd.messages import Tensors
from quorumsgd.streams import global_stream

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


class Dropout(NamedTuple):
    """One call of a dropout function in a forward pass."""

    function: Callable[..., Tensor]
    shape: torch.Size
    dtype: torch.dtype
    p: float


class Stacks(NamedTuple):
    """What some gradients are taken from. Each tensor has an entry for each, unless they share the parameters."""

    parameters: Sequence[Tensor]
    buffers: Sequence[Tensor]  # they are updated in place
    batches: Batch
    masks: Sequence[Tensor] = ()  # for each dropout
    log_priors: Tensor | None = None


def example_gradients(learner: Learner, batch: Batch, seed: int) -> tuple[Tensor, float]:
    """Return a row for each example, and the mean loss."""
    batches = tree_map(lambda whole: whole.unsqueeze(1), learner.on_device(batch))
    with global_stream(seed, learner.device):
        losses, parts = gradients(learner, Stacks(learner.parameters, stacked_buffers(learner, batch.size), batches))
    return as_matrix(parts, learner.dtype), losses.mean().item()


def stacked_buffers(learner: Learner, count: int) -> list[Tensor]:
    return [torch.stack([buffer] * count) for buffer in learner.buffer_tensors()]


def as_matrix(stacks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Return a new matrix, with a row for each entry of the stacks."""
    rows = [stack if stack.ndim == 2 else stack.reshape(len(stack), -1) for stack in stacks]
    return torch.cat(rows, dim=1).detach().to(dtype)


class OwnMasks(TorchFunctionMode):
    """Applies a worker's masks in place of the expected dropouts, and notes which it meets."""

    def __init__(self, expected: list[Dropout]) -> None:
        super().__init__()
        self._expected = expected
        self.met: list[Dropout] = []
        self.masks: Sequence[Tensor] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS or not kwargs["training"] or not 0 < kwargs["p"] < 1:
            return func(*args, **kwargs)
        values, place = args[0], len(self.met)
        self.met.append(Dropout(func, values.shape, values.dtype, kwargs["p"]))
        return values * self.masks[place] if self._expected[place : place + 1] == self.met[-1:] else values


def gradients(learner: Learner, stacks: Stacks, dropouts: OwnMasks | None = None) -> tuple[Tensor, list[Tensor]]:
    """Return the loss of each of the batches, and for each parameter the stack of their gradients."""
    model = learner.model
    model.train()
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    parameters = {name: value.detach() for name, value in zip(names, stacks.parameters, strict=True)}
    buffers = dict(zip(learner.buffer_names, stacks.buffers, strict=True))

    def loss(
        parameters: Tensors,
        buffers: Tensors,
        inputs: Any,
        targets: Tensor,
        masks: list[Tensor],
        log_prior: Tensor | None,
    ) -> Tensor:
        def call(*args: Any, **kwargs: Any) -> Any:
            return functional_call(model, {**parameters, **buffers}, args, kwargs)

        if dropouts is not None:
            dropouts.masks = masks
        with dropouts or nullcontext():
            return learner.loss_of(*learner.forward(Batch(inputs, targets), call), log_prior)

    parameters_axis = None if stacks.parameters[0].ndim == learner.parameters[0].ndim else 0
    priors_axis = None if stacks.log_priors is None else 0
    axes = (parameters_axis, 0, 0, 0, 0, priors_axis)
    each = vmap(grad_and_value(loss), axes, randomness="different" if dropouts is None else "same")
    parts, losses = each(parameters, buffers, *stacks.batches, list(stacks.masks), stacks.log_priors)
    return losses.detach(), [part.detach().reshape(len(part), -1) for part in parts.values()]
