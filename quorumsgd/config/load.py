"""From a file, a mapping and `--set` overrides to a Config, and back to YAML."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quorumsgd.config.schema import Config, default_name
from quorumsgd.config.values import read_audit
from quorumsgd.config.yaml_text import MOST_BYTES, dump_yaml, parse_yaml
from quorumsgd.errors import InputError, shown
from quorumsgd.registry.options import plain

log = logging.getLogger("quorumsgd")


def load_config(source: Any = None, overrides: Sequence[str] = ()) -> Config:
    """Read a config from a path, a mapping or a Config; None gives the defaults."""
    if isinstance(source, Config):
        return source
    folders: tuple[Path, ...] = ()
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source, folders = read_mapping(path), (path.absolute().parent,)
    if not isinstance(source, Mapping | None):
        raise InputError(f"a config cannot be {shown(source)}. Pass a mapping, the path of a YAML file, or a Config.")
    keys = {str(key): value for key, value in (source or {}).items()}
    for override in overrides:
        apply_override(keys, override)
    config = Config(**keys)
    config._folders = folders
    return config


def read_mapping(path: Path, kind: str = "config") -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
    keys = parse_yaml(text, str(path))
    if not isinstance(keys, dict | None):
        raise InputError(f"{path} holds {shown(keys)}, not keys. Write lines like `steps: 100`, with the space.")
    if not keys and kind == "config":
        log.warning(f"{path} sets no keys, so every key has its default.")
    return keys or {}


def config_data(config: Config) -> dict[str, Any]:
    try:
        return dict(plain(config.model_dump(exclude={"steps"} if config.epochs else None)))
    except TypeError as error:
        raise InputError(f"the config cannot be saved as YAML: {error}. Pass plain values as options.") from None


def config_yaml(config: Config) -> str:
    return dump_yaml(config_data(config))


def apply_override(keys: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not all(name.strip() for name in path.split(".")):
        raise InputError(f"--set {shown(override)} is not KEY=VALUE. Write it like --set rule=krum.")
    set_key(keys, path, parse_yaml(text, f"--set {path}"), "--set")


def set_key(keys: dict[str, Any], path: str, new: Any, source: str) -> None:
    """Set a key such as `attack.z`. Whatever lies on the way is copied, and not changed."""
    *parents, last = names = [name.strip() for name in path.split(".")]
    path = f"{source} {path}"
    if other := {"steps": "epochs", "epochs": "steps"}.get(".".join(names)):
        keys.pop(other, None)
    target: Any = keys
    for depth, name in enumerate(parents):
        slot = _slot(target, name, path)
        value = target[slot] if isinstance(target, list) else target.get(slot)
        if isinstance(value, str) and default_name(names[0]):
            value = {"name": value}
        elif isinstance(value, int | float | str) and names[: depth + 1] == ["audit"]:
            value = None if isinstance(value, str) else read_audit(value)
        if not isinstance(value, Mapping | list | None):
            raise InputError(f"{path}: {'.'.join(names[: depth + 1])} has no parts. Set it as a whole.")
        target[slot] = list(value) if isinstance(value, list) else dict(value or {})  # an alias may share it
        target = target[slot]
    target[_slot(target, last, path)] = new


def _slot(target: Any, name: str, path: str) -> Any:
    if not isinstance(target, list):
        return name
    if not name.isdecimal() or int(name) >= len(target):
        raise InputError(f"{path} reaches into a list of {len(target)}. Name the item by number, as in rule.0.r.")
    return int(name)
