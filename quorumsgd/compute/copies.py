"""Independent copies of a model."""

import copy
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quorumsgd.hardware.fp32_precision import fp32_precision_kept

Hooks = tuple[list[Callable[..., Any]], list[Callable[..., Any]]]  # before and after a gradient is accumulated


@torch.no_grad()
def rebuilt(model: nn.Module, build: Callable[[], nn.Module], shares_frozen: bool) -> nn.Module:
    """Build it anew, since closures, hooks and compiled code keep pointing at the original in a deep copy."""
    with fp32_precision_kept():  # or a model that turns TF32 on would undo `deterministic`
        fresh = build()
    for own, original in zip(fresh.parameters(), model.parameters(), strict=True):
        if shares_frozen and not original.requires_grad and own.device == original.device:
            own.data = original.data
        else:
            own.copy_(original)
    originals = dict(model.named_buffers())
    for name, buffer in fresh.named_buffers():
        if name in originals and originals[name].shape == buffer.shape and not buffer.equal(originals[name].cpu()):
            buffer.copy_(originals[name])
    return fresh


@torch.no_grad()
def deep_copy(model: nn.Module, shares_frozen: bool = False) -> nn.Module:
    """For a model that cannot be built anew. Its kept activations are detached, and its closures follow the copy."""
    memo: dict[int, Any] = {id(each): each for each in model.parameters() if shares_frozen and not each.requires_grad}
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    copied = copy.deepcopy(model, memo)
    for parameter, original in zip(copied.parameters(), model.parameters(), strict=True):
        if not parameter.is_leaf or parameter.requires_grad != original.requires_grad:  # as TorchScript leaves them
            parameter.detach_().requires_grad_(original.requires_grad)
        if original.requires_grad and not any(hooks_of(parameter)):
            add_hooks(parameter, hooks_of(original))
    for module in copied.modules():
        holders: list[Any] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for holder in holders:
            for key, value in list(holder.items()) if isinstance(holder, dict) else ():
                if isinstance(value, FunctionType) and value.__closure__:
                    holder[key] = _rebound(value, memo)
    return copied


def hooks_of(parameter: Tensor) -> Hooks:
    """Return the hooks on its gradient, which torch neither copies nor pickles."""
    before, after = parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def add_hooks(parameter: Tensor, hooks: Hooks) -> None:
    for hook in hooks[0]:
        parameter.register_hook(hook)
    for hook in hooks[1]:
        parameter.register_post_accumulate_grad_hook(hook)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    def follow(cell: CellType) -> CellType:
        is_copied = CellType() != cell and id(cell.cell_contents) in copies
        return CellType(copies[id(cell.cell_contents)]) if is_copied else cell

    cells = tuple(map(follow, function.__closure__ or ()))
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound
