"""Lets a user's rule, attack or loss that was written for the CPU run beside tensors on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


def host_tensors_follow(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, an operation that fails on a mix of CPU and GPU tensors is made on the GPU."""
    return nullcontext() if device.type == "cpu" else _HostTensorsFollow(device)


@contextmanager
def plugin_generator(seed: int, device: torch.device) -> Iterator[torch.Generator]:
    """Yield a generator from which a plug-in can draw on its rows' device and on the CPU alike."""
    generator = torch.Generator(device).manual_seed(seed)
    with host_tensors_follow(device), nullcontext() if device.type == "cpu" else _HostDraws(generator):
        yield generator


class _HostTensorsFollow(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if len({tensor.device for tensor in _tensors(args, kwargs)}) < 2:
                raise
        moved = {id(tensor): tensor.to(self._device) for tensor in _tensors(args, kwargs)}
        moved_args, moved_kwargs = tree_map_only(Tensor, lambda tensor: moved[id(tensor)], (args, kwargs))
        result = func(*moved_args, **moved_kwargs)
        for tensor in _tensors(args, kwargs):  # an operation may write to any of them, as batch_norm does
            if tensor.is_cpu and not tensor.requires_grad and not tensor.equal(after := moved[id(tensor)].cpu()):
                tensor.copy_(after.detach())
        return result


class _HostDraws(TorchFunctionMode):
    """A torch generator serves one device. So a draw on the CPU goes to a second one, with the same seed."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator, self._on_host = generator, torch.Generator().manual_seed(generator.initial_seed())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is self._generator and _result_device(args, kwargs).type == "cpu":
            if self._on_host.initial_seed() != self._generator.initial_seed():  # the plug-in has seeded it anew
                self._on_host.manual_seed(self._generator.initial_seed())
            kwargs = kwargs | {"generator": self._on_host}
        return func(*args, **kwargs)


def _tensors(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]


def _result_device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    return next((tensor.device for tensor in _tensors(args, kwargs) if tensor.is_cuda), torch.device("cpu"))
