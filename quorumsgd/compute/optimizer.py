"""Any torch.optim optimizer, stepped with one flat vector as its gradient."""

import inspect
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError, cause, shown
from quorumsgd.messages import Tensors
from quorumsgd.registry import Entry, Registry
from quorumsgd.registry.options import Option
from quorumsgd.streams import derive_seed, global_stream, user_stream

OptimizerFactory = Callable[[nn.Module], torch.optim.Optimizer]
NO_DECAY = Option("no_decay", list[str] | str, ())

_UNMET_NEEDS: dict[object, str] = {
    torch.optim.LBFGS: "to evaluate the loss itself",
    torch.optim.SparseAdam: "sparse gradients",
}

# Each number's step follows from its own gradients, so these can be stepped on any part of a parameter.
_ELEMENTWISE = ("SGD", "ASGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Rprop")
COUNTERS = ("step", "mu_product", "eta", "mu")  # all else in their state has a number for each of a parameter's
WIDEST_VECTOR = 64  # numbers. Torch may round those after a tensor's last whole vector otherwise

OPTIMIZERS = Registry("optimizer", supplied=("params",))
for _name, _class in inspect.getmembers(torch.optim, inspect.isclass):
    if issubclass(_class, torch.optim.Optimizer) and _class is not torch.optim.Optimizer:
        OPTIMIZERS.register(_name.lower())(_class)


@dataclass(frozen=True)
class Schedule:
    factor: Callable[[int], float]  # of the learning rate, once that many steps are done
    settings: Callable[[int], Mapping[str, Any]] = lambda done: {}  # other options, as OneCycleLR has for the momentum
    cycles_momentum: bool = False

    def __call__(self, done: int) -> float:
        return self.factor(done)


def resolve_optimizer(
    plugin: Plugin, folders: Sequence[Path] = (), clip_grad_norm: float | None = None
) -> tuple[Plugin, OptimizerFactory]:
    entry = OPTIMIZERS.find(plugin.name, "optimizer", folders)
    if needs := _UNMET_NEEDS.get(entry.factory):
        raise InputError(f"optimizer {entry.name} needs {needs}, and gets one dense vector a step. Use adam.")
    given = ({"lr": 0.1} if entry.factory is torch.optim.SGD else {}) | dict(plugin.options)
    words = []
    if "no_decay" in given and "no_decay" not in entry.options:  # the user's own optimizer may have such an option
        words = NO_DECAY.read(given.pop("no_decay"), "optimizer.no_decay")
    words = [words] if isinstance(words, str) else words
    arguments = entry.read({name: _numbers(value, name) for name, value in given.items()}, "optimizer", folders)
    if "lr" in entry.options and not entry.options["lr"].required:
        arguments.setdefault("lr", entry.options["lr"].default)
    resolved = Plugin(entry.name, arguments | ({"no_decay": words} if words else {}))
    return resolved, partial(_build, entry, arguments, words, clip_grad_norm)


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    return any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE)


def undecayed(model: nn.Module, words: Sequence[str]) -> set[int]:
    """Return the ids of the parameters whose name, or whose own layer's class name, holds one of the words."""
    return {
        id(parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if any(word.lower() in f"{name} {type(module).__name__}".lower() for word in words) and parameter.requires_grad
    }


def _numbers(value: Any, name: str) -> Any:
    """Read quoted numbers as numbers, whether or not this version of torch declares the argument's type."""
    if isinstance(value, list | tuple):
        return tuple(_numbers(item, name) for item in value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, float) and not math.isfinite(value) or name == "lr" and isinstance(value, str):
        raise InputError(f"optimizer.{name} cannot be {shown(value)}. It should be a finite number, such as 0.1.")
    return value


def _build(
    entry: Entry, arguments: dict[str, Any], no_decay: Sequence[str], clip_grad_norm: float | None, model: nn.Module
) -> torch.optim.Optimizer:
    parameters = _trainable(model)
    groups: list[Any] = parameters
    if no_decay and (spared := undecayed(model, no_decay)):
        groups = [
            {"params": [each for each in parameters if id(each) not in spared]},
            {"params": [each for each in parameters if id(each) in spared], "weight_decay": 0.0},
        ]
    try:
        optimizer = entry.factory(groups, **arguments)
    except Exception as error:
        raise InputError(f"optimizer {entry.name} cannot be built: {cause(error)}. Mend its options.") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer {entry.name} gave a {type(optimizer).__name__}. Return a torch.optim.Optimizer.")
    if clip_grad_norm is not None:
        optimizer.register_step_pre_hook(lambda *_: _clip(parameters, clip_grad_norm))
    return optimizer


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _clip(parameters: list[nn.Parameter], longest: float) -> None:
    for parameter in parameters:  # a gradient is a view of a vector that a rule or a method may keep
        parameter.grad = None if parameter.grad is None else parameter.grad.clone()
    nn.utils.clip_grad_norm_(parameters, longest)


class FlatOptimizer:
    def __init__(self, model: nn.Module, build: OptimizerFactory, schedule: Schedule) -> None:
        self._parameters = _trainable(model)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._starts = [0, *accumulate(self._sizes)]
        self._optimizer = build(model)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._in_groups = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        self._schedule = schedule

    def rate(self, step: int) -> float:
        return float(self._rates[0] * self._schedule(step - 1))

    def apply(self, vector: Tensor, step: int, seed: int | None = None) -> None:
        """Noise that a user's optimizer draws follows from the seed and the step, so that it can be repeated."""
        with ExitStack() as streams:
            if seed is not None and not type(self._optimizer).__module__.startswith("torch.optim."):
                seed = derive_seed(seed, "optimizer", step=step)
                streams.enter_context(user_stream(seed))
                streams.enter_context(global_stream(seed, vector.device))
            self.apply_parts(vector.split(self._sizes), step)

    def apply_parts(self, gradients: Sequence[Tensor], step: int) -> None:
        self._set_rates(step)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.view(parameter.shape).to(parameter.dtype)
        self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def preview(self, vector: Tensor, step: int, seed: int | None = None) -> Tensor:
        """Return the flat parameters that `apply` would give, and leave everything as it was."""
        before, state = [parameter.clone() for parameter in self._parameters], self.state_dict()
        self.apply(vector.clone(), step, seed)
        moved = torch.cat([parameter.reshape(-1).to(vector.dtype) for parameter in self._parameters])
        for parameter, value in zip(self._parameters, before, strict=True):
            parameter.copy_(value)
        self.load_state_dict(state)
        return moved

    @property
    def previews_columns(self) -> bool:
        """A hook, such as that of `clip_grad_norm`, needs the whole gradient."""
        return is_elementwise(self._optimizer) and not self._optimizer._optimizer_step_pre_hooks

    @torch.no_grad()
    def preview_columns(self, gradient: Tensor, columns: slice, step: int) -> Tensor:
        """Return what `apply` would make of some columns of the flat parameters, given only their gradient."""
        self._set_rates(step)
        optimizer, copies, states, moved = self._optimizer, {}, {}, []
        for index in range(bisect_right(self._starts, columns.start) - 1, bisect_left(self._starts, columns.stop)):
            parameter, start, size = self._parameters[index], self._starts[index], self._sizes[index]
            first, last = max(columns.start - start, 0), min(columns.stop - start, size)
            wide = slice(first - first % WIDEST_VECTOR, last + -last % WIDEST_VECTOR)
            wanted = slice(first - wide.start, last - wide.start)
            copy = copies[id(parameter)] = parameter.reshape(-1)[wide].clone()
            copy.grad = torch.zeros_like(copy)
            copy.grad[wanted] = gradient[start + first - columns.start : start + last - columns.start]
            kept = optimizer.state.get(parameter, {}).items()
            states[copy] = {name: (each if name in COUNTERS else each.reshape(-1)[wide]).clone() for name, each in kept}
            moved.append(copy[wanted])
        groups, state = optimizer.param_groups, optimizer.state
        optimizer.state = defaultdict(dict, states)
        optimizer.param_groups = [
            {**group, "params": [copies[id(each)] for each in group["params"] if id(each) in copies]}
            for group in groups
        ]
        try:
            optimizer.step()
        finally:
            optimizer.param_groups, optimizer.state = groups, state
        return torch.cat([each.to(gradient.dtype) for each in moved])

    def layout(self) -> list[tuple[int, torch.Size]]:
        """Return the first column and the shape of each parameter, in the order in which `state_dict` numbers them."""
        starts = dict(zip(map(id, self._parameters), self._starts, strict=False))
        return [(starts[id(parameter)], parameter.shape) for parameter in self._in_groups]

    def _set_rates(self, step: int) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group.update(self._schedule.settings(step - 1), lr=rate * self._schedule(step - 1))

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the optimizer's state. A Python number becomes a tensor whose name ends in `#`."""
        tensors = {}
        for index, entries in self._optimizer.state_dict()["state"].items():
            for name, value in entries.items():
                if isinstance(value, Tensor):
                    tensors[f"{index}.{name}"] = value.detach().clone().contiguous()
                elif isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else None
                    tensors[f"{index}.{name}#"] = torch.tensor(value, dtype=dtype)
                elif value is not None:
                    raise InputError(f"the optimizer's state {name} is a {type(value).__name__}. Keep it as a tensor.")
        return tensors

    def load_state_dict(self, tensors: Tensors) -> None:
        state: dict[int, dict[str, Any]] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            value = tensor.item() if name.endswith("#") else tensor.clone()
            state.setdefault(int(index), {})[name.removesuffix("#")] = value
        self._optimizer.load_state_dict({"state": state, "param_groups": self._optimizer.state_dict()["param_groups"]})
        for position, entries in state.items():  # torch has cast them to the parameter's dtype, which rounds otherwise
            loaded = self._optimizer.state[self._in_groups[position]]
            for name, value in entries.items():
                if isinstance(value, Tensor):
                    loaded[name] = value.to(loaded[name].device)
