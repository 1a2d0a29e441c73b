"""What a grid's values are called in its tables and figures."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quorumsgd.config.schema import default_name
from quorumsgd.errors import InputError, shown
from quorumsgd.registry import REGISTRY_OF_KEY, RULES

LABEL = "label"
LONGEST_LABEL = 200
_REGISTRIES = REGISTRY_OF_KEY | {"rule": RULES, "model_rule": RULES}


def label_of(value: Any) -> str:
    """Word a value on one line: `krum`, `ipm(epsilon=2)`, `arc+flag(r=4)` or `[100, 200]`."""
    if isinstance(value, Mapping):
        options = ", ".join(f"{name}={label_of(item)}" for name, item in value.items() if name != "name")
        if "name" not in value:
            return options or "{}"
        return f"{value['name']}({options})" if options else str(value["name"])
    if isinstance(value, list) and value and all(isinstance(item, str | Mapping) for item in value):
        return "+".join(map(label_of, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def labelled(key: str, value: Any, folders: Sequence[Path] = ()) -> tuple[str, Any]:
    """Return what a key's value is called, and the value without the `label` that may say so."""
    if default_name(key) and isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        labels, items = zip(*(labelled(key, item, folders) for item in value), strict=True)
        return "+".join(labels), list(items)
    names = value if isinstance(value, Mapping) else ()
    spelling = next((name for name in names if str(name).lower() == LABEL), None)
    if spelling is None or not default_name(key) or _has_own_label(key, value, folders):
        return label_of(value), value
    label = value[spelling]
    text = " ".join(str(label).split())
    if isinstance(label, Mapping | list | bool | None) or not 0 < len(text) <= LONGEST_LABEL:
        raise InputError(
            f"{key}.label cannot be {shown(label)}. Give a text of 1 to {LONGEST_LABEL} characters, in quotes."
        )
    return text, {name: option for name, option in value.items() if name != spelling}


def _has_own_label(key: str, value: Mapping[str, Any], folders: Sequence[Path]) -> bool:
    """As `csv` has, for a column."""
    name = str(value.get("name", default_name(key)))
    for stage in (name, *name.split("+")) if key in _REGISTRIES else ():
        with suppress(InputError):  # the check of the cells reports it
            if _REGISTRIES[key].find(stage, key, folders).option(LABEL) is not None:
                return True
    return False
