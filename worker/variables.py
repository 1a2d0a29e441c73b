"""Finds what a user's function can keep between calls: the variables that it names, and what those hold."""

import io
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import tee
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, deque, set)
MOST_ITEMS = 1000  # a larger container holds data, and is not searched
MOST_COPIED_ITEMS = 100_000  # a larger one is shared too, since each round would copy it
UNSET = object()


class Variable(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


class Search:
    """It enters the user's own code and objects, and a library's objects only if they have a `state_dict`."""

    def __init__(self, model: nn.Module, functions: Iterable[Callable[..., Any]]) -> None:
        functions = list(functions)
        self._own_packages = {"__main__", *map(_package_of, functions)}
        trained = [each for each in model.parameters() if each.requires_grad]
        # Tensors of these shapes are a counter or a hand-written momentum, and others are data.
        self._shapes = {(), (sum(each.numel() for each in trained),), *(each.shape for each in trained)}
        tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
        self._seen: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers(), *tables)}
        self._storages = set(map(_storage_of, trained))
        self._branches: dict[int, tuple[Any, Any, Any]] = {}
        self._variables: dict[Any, Variable] = {}
        self._tensors: list[Tensor] = []
        waiting = [(each, False) for each in (model, *functions)]
        while waiting:
            value, is_state = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                is_state = (is_state and not isinstance(value, FunctionType)) or hasattr(type(value), "load_state_dict")
                waiting += [(part, is_state) for part in self._parts_of(value, is_state)]

    def has_reached(self, value: object) -> bool:
        return id(value) in self._seen

    def second_values(self) -> list[tuple[Variable, Any]]:
        """Return each variable with an independent copy of its value."""
        copies = [(_attribute(tensor, "data"), tensor.data.clone()) for tensor in self._tensors]
        for variable in self._variables.values():
            first, second = self._branched(variable.read())
            variable.write(first)
            copies.append((variable, second))
        return copies

    def _parts_of(self, value: Any, is_state: bool) -> Iterable[Any]:
        """Note the variables that a value has, and return what to search next."""
        if isinstance(value, Tensor):
            is_kept = is_state or isinstance(value, nn.Parameter) or value.shape in self._shapes
            if is_kept and _storage_of(value) not in self._storages:  # a view of the weights must stay one
                self._tensors.append(value)
            return ()
        if type(value) in CONTAINERS and len(value) <= MOST_COPIED_ITEMS:
            self._variables[id(value)] = Variable(_Contents(value).read, _Contents(value).write)
        if type(value) in CONTAINERS or isinstance(value, tuple):
            items = value.values() if isinstance(value, dict) else value
            return list(items) if is_state or len(value) <= MOST_ITEMS else ()
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, partial):
            self._variables[id(value)] = Variable(lambda: value.args, partial(_set_arguments, value))
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType):
            return self._parts_of_function(value)
        return self._parts_of_object(value)

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        if hasattr(function, "__wrapped__") and not self._is_own(function.__globals__.get("__name__")):
            return [function.__wrapped__]
        if not self._is_own(function.__module__):
            return []
        names, spaces = set(_names_in(function.__code__)), [function.__globals__]
        modules = [each for each in map(function.__globals__.get, names) if isinstance(each, ModuleType)]
        spaces += [vars(module) for module in modules if self._is_own(module.__name__)]
        found: dict[Any, Variable] = {(id(space), name): _name(space, name) for space in spaces for name in names}
        found |= {id(cell): _cell(cell) for cell in function.__closure__ or ()}
        found[id(function)] = _attribute(function, "__defaults__")
        self._variables |= found
        return [vars(function), function.__kwdefaults__, *(variable.read() for variable in found.values())]

    def _parts_of_object(self, value: Any) -> list[Any]:
        kind = value if isinstance(value, type) else type(value)
        own_kinds = [each for each in kind.__mro__ if self._is_own(each.__module__)]
        is_entered = own_kinds or kind in (SimpleNamespace, Namespace) or hasattr(kind, "load_state_dict")
        if not is_entered or issubclass(kind, Dataset | DataLoader):
            return []
        methods = [each for own in own_kinds for each in vars(own).values() if isinstance(each, FunctionType)]
        return [getattr(value, "__dict__", None), *methods]

    def _is_own(self, module: str | None) -> bool:
        package = (module or "__main__").partition(".")[0]
        if package in self._own_packages:
            return True
        is_installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
        return not is_installed and package not in (*sys.stdlib_module_names, "quorumsgd")

    def _branched(self, value: Any) -> tuple[Any, Any]:
        """An iterator cannot be copied, so each side gets one that yields the same items."""
        if type(value) is tuple and len(value) <= MOST_ITEMS:
            firsts, seconds = zip(*map(self._branched, value), strict=True) if value else ((), ())
            return (value, value) if all(map(is_, firsts, value)) else (firsts, seconds)
        if not isinstance(value, Iterator) or isinstance(value, io.IOBase) or self._is_own(type(value).__module__):
            return value, value
        if id(value) not in self._branches:
            self._branches[id(value)] = value, *tee(value)  # type: ignore[assignment]
        return self._branches[id(value)][1:]


class _Contents(NamedTuple):
    """Of a container, as a tuple: its items, or its keys and then its values."""

    container: Any

    def read(self) -> tuple[Any, ...]:
        return (*self.container, *self.container.values()) if self._is_dict else tuple(self.container)

    def write(self, contents: tuple[Any, ...]) -> None:
        container, present = self.container, self.read()
        if len(present) == len(contents) and all(map(is_, present, contents)):
            return  # another thread, or an iterator, may be reading it
        container.clear()
        if self._is_dict:
            half = len(contents) // 2
            container.update(dict(zip(contents[:half], contents[half:], strict=True)))
        elif isinstance(container, set):
            container.update(contents)
        else:
            container.extend(contents)

    @property
    def _is_dict(self) -> bool:
        return isinstance(self.container, dict)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _attribute(holder: object, name: str) -> Variable:
    return Variable(partial(getattr, holder, name), partial(setattr, holder, name))


def _name(space: dict[str, Any], name: str) -> Variable:
    def write(value: Any) -> None:
        if value is UNSET:
            space.pop(name, None)
        else:
            space[name] = value

    return Variable(partial(space.get, name, UNSET), write)


def _cell(cell: CellType) -> Variable:
    def read() -> Any:
        with suppress(ValueError):
            return cell.cell_contents
        return UNSET

    def write(value: Any) -> None:
        if value is UNSET:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return Variable(read, write)


def _set_arguments(function: Any, arguments: tuple[Any, ...]) -> None:
    function.__setstate__((function.func, arguments, function.keywords, vars(function)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _package_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", None)).partition(".")[0]
