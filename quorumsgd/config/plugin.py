"""A plug-in as a config names it: a bare name, or a mapping of `name` and options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from quorumsgd.errors import InputError, shown
from quorumsgd.registry import CALLBACKS, METRICS, REGISTRY_OF_KEY, normalise
from quorumsgd.registry.table import is_built, name_given_object, name_live_object

MOST_LISTED = 16
_REGISTRIES = REGISTRY_OF_KEY | {"metrics": METRICS, "callbacks": CALLBACKS}


@dataclass(frozen=True)
class Plugin:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def is_named(self, name: str) -> bool:
        return normalise(self.name) == normalise(name)

    def as_data(self) -> str | dict[str, Any]:
        return {"name": self.name, **self.options} if self.options else self.name


def read_plugin(value: Any, key: str, default_name: str | None = None) -> Plugin:
    """Read a plug-in. A mapping without a name gives options to the key's default plug-in."""
    if isinstance(value, Plugin):
        return value
    if isinstance(value, Mapping):
        options = {str(name): option for name, option in value.items()}
        name = options.pop("name", default_name)
    else:
        name, options = value, {}
    if key in _REGISTRIES and _REGISTRIES[key].takes_objects and is_built(name) and not _is_yaml(name):
        name = name_given_object(name)
    elif key in ("optimizer", "schedule") and hasattr(name, "step") and not isinstance(name, type):
        raise InputError(
            f"{key} is a built {type(name).__name__}, and the server builds its own. "
            f"Pass the class with its arguments, as in {{'name': {type(name).__name__}, ...}}."
        )
    elif callable(name):
        name = name_live_object(name)
    if name is None and default_name == "none":
        name = "none"
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"{key} cannot be {shown(value)}. It should be a name, or a mapping with `name` and options.")
    return Plugin(name.strip(), options)


def read_chain(value: Any, key: str, default_name: str | None = None) -> tuple[Plugin, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(read_plugin(stage, key) for stage in value)
    return (read_plugin(value, key, default_name),)


def read_list(value: Any, key: str, default_name: str | None = None) -> tuple[Plugin, ...]:
    if value is None:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MOST_LISTED:
        raise InputError(f"{key} lists {len(items)}, and may list {MOST_LISTED}. Remove some.")
    return tuple(read_plugin(item, key) for item in items)


def read_one_or_several(value: Any, key: str, default_name: str | None = None) -> Plugin | tuple[Plugin, ...]:
    if isinstance(value, list | tuple):
        return read_list(value, key) or read_plugin(None, key, default_name)
    return read_plugin(value, key, default_name)


def _is_yaml(value: Any) -> bool:
    """Whether a file could hold it, so that it is a slip and no data set."""
    items = list(value.values()) if isinstance(value, dict) else value
    is_plain = isinstance(value, str | int | float | None | date)
    return is_plain or isinstance(items, list) and all(map(_is_yaml, items[:10]))
