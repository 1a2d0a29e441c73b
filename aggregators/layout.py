"""Flattens models, such as `state_dict`s, into the rows that a rule sees, and gives a result their form again."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.aggregators.base import Shape, slices_of
from quorumsgd.aggregators.kernels.cpu import empty_matrix
from quorumsgd.errors import InputError, shown

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Array = TypeVar("Array", Tensor, NDArray[Any])


@dataclass(frozen=True)
class Layout:
    """The entries that make up a row, in its order."""

    shapes: Mapping[str, Shape]

    @cached_property
    def layers(self) -> dict[str, slice]:
        return slices_of(self.shapes)

    @property
    def length(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, row: Array) -> dict[str, Array]:
        """Return each entry as a view of the row, to read or to fill."""
        return {name: row[self.layers[name]].reshape(shape) for name, shape in self.shapes.items()}

    def ordered_as(self, remembered: "Layout | None") -> "Layout":
        """Return the layout of a rule's state, if it has one, since the order of a dict's keys may change."""
        if remembered is None:
            return self
        for name in (*remembered.shapes, *self.shapes):
            now, before = self.shapes.get(name, "absent"), remembered.shapes.get(name, "absent")
            if now != before:
                raise InputError(
                    f"entry {shown(name)} is {now}, and was {before} in the model that the rule remembers. "
                    "Start with a fresh state for each model."
                )
        return remembered

    def as_tensor(self) -> Tensor:
        return torch.tensor(list(json.dumps(dict(self.shapes)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, stored: Tensor) -> "Layout":
        return cls({name: tuple(shape) for name, shape in json.loads(bytes(stored.tolist())).items()})


class Models:
    """A list of dicts, or of lists of arrays, all of one form.

    Only floating-point entries enter the rows: a counter would swamp the distances, and no mean of it is whole.
    """

    def __init__(self, models: Sequence[Any], remembered: Layout | None = None) -> None:
        self._first = models[0]
        self._entries = [self._entries_of(model, f"model {index}") for index, model in enumerate(models)]
        for index, entries in enumerate(self._entries):
            _check_alike(entries, f"model {index}", self._entries[0], ("shape", "dtype", "device"))
        self._floats = {name: entry for name, entry in self._entries[0].items() if entry.is_floating_point()}
        self.layout = Layout({name: tuple(entry.shape) for name, entry in self._floats.items()}).ordered_as(remembered)
        if not self.layout.length:
            raise InputError("the models have no floating-point value for a rule to combine. Pass weights as floats.")

    def matrix(self) -> Tensor:
        dtype = reduce(torch.promote_types, (entry.dtype for entry in self._floats.values()))
        return self._flattened(self._entries, dtype)

    def row_of(self, value: Any, what: str) -> Any:
        """Flatten one more model, such as a trusted gradient. Anything else is returned as it is."""
        if not is_model(value):
            return value
        floats = {name: entry for name, entry in self._entries_of(value, what).items() if entry.is_floating_point()}
        _check_alike(floats, what, self._floats, ("shape",))
        dtype = reduce(torch.promote_types, (entry.dtype for entry in floats.values()))
        return self._flattened([floats], dtype)[0]

    def restored(self, vector: Tensor) -> Any:
        """Return a model like the first, whose entries share no memory."""
        parts, values = self.layout.split(vector), []
        originals = self._first.values() if isinstance(self._first, Mapping) else self._first
        for (name, like), original in zip(self._entries[0].items(), originals, strict=True):
            part = parts[name] if name in parts else self._median_of(name)
            values.append(_of_kind(original, part.to(like.device, like.dtype, copy=True)))
        return _in_container(self._first, values)

    def _median_of(self, name: str) -> Tensor:
        return torch.from_numpy(whole_median([entries[name].cpu().numpy() for entries in self._entries]))

    def _flattened(self, models: Sequence[Mapping[str, Tensor]], dtype: torch.dtype) -> Tensor:
        device = next(iter(self._floats.values())).device
        matrix = empty_matrix(len(models), self.layout.length, dtype, device)
        for name, shape in self.layout.shapes.items():
            parts = matrix[:, self.layout.layers[name]].view(len(models), *shape)
            for part, entries in zip(parts, models, strict=True):
                part.copy_(entries[name])
        return matrix

    def _entries_of(self, model: Any, what: str) -> dict[str, Tensor]:
        is_dict = isinstance(self._first, Mapping)
        if not isinstance(model, Mapping if is_dict else list | tuple):
            raise InputError(
                f"{what} is a {type(model).__name__}, but model 0 is a {type(self._first).__name__}. "
                "Pass all in one form."
            )
        entries = {}
        for key, value in model.items() if isinstance(model, Mapping) else enumerate(model):
            entry = f"entry {shown(key)} of {what}"
            if not isinstance(value, Tensor | np.ndarray | np.generic):
                raise InputError(f"{entry} is a {type(value).__name__}. Pass a tensor or an array, or remove it.")
            if str(key) in entries:
                raise InputError(f"{entry} has a key that reads like another. Rename it.")
            entries[str(key)] = dense_tensor(value, entry)
        return entries


def is_model(value: Any) -> bool:
    """A list of scalars is a flat row, even if they are tensors."""
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))  # quick for a long list of numbers
        has_arrays = any(issubclass(kind, Tensor | np.ndarray) for kind in kinds)
        return has_arrays and any(getattr(entry, "ndim", 0) for entry in value)
    return isinstance(value, Mapping)


def models_in(rows: Any, remembered: Layout | None = None) -> Models | None:
    """Return None for flat rows."""
    if isinstance(rows, Mapping):
        raise InputError("rows is a single dict. Pass a list, with one dict for each worker.")
    if isinstance(rows, Sequence) and rows and is_model(rows[0]):
        return Models(rows, remembered)
    return None


def whole_median(values: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return each coordinate's lower median, which is exact for integers of any size and for booleans."""
    return np.array(np.sort(np.stack(values), axis=0)[(len(values) - 1) // 2])


def dense_tensor(value: Any, what: str) -> Tensor:
    """Return a tensor of real numbers, without a copy where that is possible."""
    try:
        if isinstance(value, np.generic):
            value = np.array(value)
        if isinstance(value, np.ndarray):  # torch cannot view read-only, byte-swapped or reversed memory
            viewable = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
            value = value if viewable else value.astype(value.dtype.newbyteorder("="), order="C")
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not a tensor, an array or a list of numbers: {error}") from None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise InputError(f"{what} is not a dense tensor. Pass a dense one, for example from to_dense().")
    if tensor.dtype in FLOAT_DTYPES:
        return tensor.resolve_neg()
    if tensor.is_complex() or tensor.is_floating_point() or tensor.is_quantized:
        raise InputError(f"{what} has dtype {tensor.dtype}. Pass float16, bfloat16, float32 or float64.")
    return tensor


def _check_alike(entries: Mapping[str, Tensor], what: str, first: Mapping[str, Tensor], traits: Sequence[str]) -> None:
    if lacking := [name for name in first if name not in entries]:
        raise InputError(f"{what} lacks entry {shown(lacking[0])}, which model 0 has. Pass the same entries in each.")
    for name, entry in entries.items():
        if name not in first:
            raise InputError(f"{what} has entry {shown(name)}, which model 0 lacks. Pass the same entries in each.")
        for trait in traits:
            found, wanted = getattr(entry, trait), getattr(first[name], trait)
            if found != wanted:
                raise InputError(
                    f"entry {shown(name)} has {trait} {found} in {what}, but {wanted} in model 0. "
                    f"Pass it with one {trait} in all."
                )


def _of_kind(original: Any, tensor: Tensor) -> Any:
    if isinstance(original, Tensor):
        return tensor
    array = tensor.numpy().astype(original.dtype, copy=False)
    return array[()] if isinstance(original, np.generic) else array


def _in_container(original: Any, values: list[Any]) -> Any:
    if isinstance(original, Mapping):
        result = copy.copy(original) if isinstance(original, dict) else {}  # a copy keeps a state_dict's _metadata
        result.update(zip(original, values, strict=True))
        return result
    if hasattr(original, "_make"):  # a named tuple
        return original._make(values)
    return tuple(values) if isinstance(original, tuple) else values
