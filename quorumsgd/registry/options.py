"""Typed options: reading one from what a user wrote, and writing it back as plain data."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from quorumsgd.errors import InputError, shown

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
HubName = Annotated[str, "a name on a hub, or a folder"]

_NUMBERS = list[float] | list[list[float]] | float | None
_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclass(frozen=True)
class Option:
    parameter: str
    annotation: Any
    default: Any

    @property
    def name(self) -> str:
        return self.parameter.removesuffix("_")  # `lambda` cannot be a parameter's name

    @property
    def required(self) -> bool:
        return self.default is Parameter.empty

    @property
    def is_tensor(self) -> bool:
        """A config holds it as a list, which YAML can write."""
        kinds = {getattr(kind, "__name__", "") for kind in get_args(self.annotation) or [self.annotation]}
        return kinds - {"NoneType"} == {"Tensor"} and get_origin(self.annotation) not in (list, tuple)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        annotation = _NUMBERS if self.is_tensor else self.annotation
        return TypeAdapter(tuple[annotation], config=_RULES)  # type: ignore[valid-type]

    def read(self, value: Any, key: str, folders: Sequence[Path] = ()) -> Any:
        """Return the value in the declared type. A path becomes absolute."""
        value = value.tolist() if self.is_tensor and hasattr(value, "tolist") else value
        try:
            (typed,) = self._adapter.validate_python((value,))
        except ValidationError as error:
            raise invalid(key, value, error.errors()) from None
        if isinstance(value, bool) and not isinstance(typed, bool):
            raise InputError(f"{key} cannot be {value}. It should be a number.")
        if isinstance(typed, Path) or isinstance(typed, str) and Path in get_args(self.annotation):
            return locate(Path(typed), folders)
        is_hub_name = self.annotation in (HubName, HubName | None) and typed is not None
        if is_hub_name and (folder := locate(Path(typed), folders)).is_dir():
            return str(folder)
        return typed


def as_tensor(numbers: Any) -> Any:
    import torch

    return None if numbers is None else torch.tensor(numbers)


def invalid(key: str, value: Any, problems: Sequence[Any]) -> InputError:
    """Word pydantic's complaints about one value."""
    wanted = dict.fromkeys(_complaint(problem) for problem in problems)
    return InputError(f"{key} cannot be {shown(value)}. It {', or it '.join(wanted)}.")


def _complaint(problem: Any) -> str:
    if problem["type"] == "int_parsing_size":
        return "should be a whole number of at most 18 digits"
    if problem["type"] == "less_than_equal":
        return f"should be at most {problem['ctx']['le']:,}"
    return str(problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to parse")[0])


def locate(path: Path, folders: Sequence[Path]) -> Path:
    """Make a path absolute: under the first of `folders` and the current one that holds it, or else under the first."""
    try:
        places = [folder / path.expanduser() for folder in (*folders, Path.cwd())]
        found = (place for place in places if glob.glob(glob.escape(str(place)).replace("{rank}", "*")))
        return next(found, places[0])
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"the path {shown(str(path))} cannot be used: {error}") from None


def plain(value: Any) -> Any:
    """Return the value as YAML can hold it, or raise TypeError."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not a number, text, list or mapping")
