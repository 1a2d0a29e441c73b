"""Names a cell's folder after all that its result depends on."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from blake3 import blake3

from quorumsgd.bench.imports import imported_files
from quorumsgd.bench.record import VERIFIED, VOTED
from quorumsgd.bench.sources import stamp_of
from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.plan.defence import defence_name
from quorumsgd.plan.identity import contents
from quorumsgd.plan.plan import Plan
from quorumsgd.record import migrations
from quorumsgd.record.migrations import OptionNames

_NUMBER = re.compile(rb" [-+.e0-9]+$", re.MULTILINE)  # as a value in YAML


def cell_folder(plan: Plan, out: Path) -> str:
    """Return the folder under `out`. A cell that is stored already keeps its name."""
    label = re.sub(r"[^\w+-]+", "_", f"{rule_name(plan)[-40:]}-{plan.config.attack_name[-40:]}", flags=re.ASCII)

    def folder_of(config: Config, facts: dict[str, str], imported: list[Path]) -> Path:
        return out / "cells" / f"{label}-{config.seed}-{_fingerprint(_keys_of(config), facts, imported)}"

    imported = [path for text in _texts(_keys_of(plan.config)) for path in _imported(text)]
    shared = contents(plan)
    facts = {**shared, **plan.own_data}
    newest = folder_of(plan.config, facts, imported)
    if newest.exists():
        return f"cells/{newest.name}"
    for known in _stored_options(out).get(_plugin_names(plan.config), ()):
        config = migrations.as_stored_with(plan.config, known)
        same = folder_of(config, facts, imported)
        stored = same if same.exists() else migrations.cell_of_format_1(config, shared, plan.data, imported, folder_of)
        if stored:
            return f"cells/{stored.name}"
    return f"cells/{newest.name}"


def rule_name(plan: Plan) -> str:
    """The verified mean must not pass for the average, which is its rule, nor the vote for the guarded model."""
    defence = defence_name(plan.config, plan.chain)
    return defence if defence in (VERIFIED, VOTED) else plan.chain.name


def source_stamps(config: Config) -> dict[str, int]:
    """Of a cell's code, data and model. Another file that an option names may be one that a plug-in writes."""
    keys = _keys_of(config)
    code = [path for text in _texts(keys) for path in (_file_named(text), *_imported(text)) if path]
    read = [path for text in _texts([keys.get("data"), keys.get("model")]) if (path := _file_named(text))]
    return {str(path): _first_stamp(path) for path in (*(path for path in code if path.suffix == ".py"), *read)}


_first_stamp = cache(stamp_of)  # as the digests are


@cache
def _stored_options(out: Path) -> dict[tuple[str, ...], list[OptionNames]]:
    """For each set of plug-ins in the stored cells, which options they have been stored with."""
    stored: dict[tuple[str, ...], list[OptionNames]] = {}
    seen = set()
    for path in sorted(out.glob("cells/*/config.yaml")):
        with suppress(InputError, OSError):  # a damaged cell is not reused
            outline = hash(_NUMBER.sub(b"", path.read_bytes()))
            if outline in seen:
                continue  # parsing each of thousands would take a minute
            seen.add(outline)
            config = load_config(path)
            spellings = stored.setdefault(_plugin_names(config), [])
            names = migrations.option_names(config)
            if names not in spellings:
                spellings.append(names)
    return stored


def _plugin_names(config: Config) -> tuple[str, ...]:
    """A chain without options is stored as one name, `a+b`."""
    return tuple(name for _, plugin in migrations.plugins_in(config) for name in plugin.name.split("+"))


def _keys_of(config: Config) -> dict[str, Any]:
    """Keys at their default are left out, so that adding a key to the config renames no cell."""
    defaults = _defaults(config.format)
    keys = {key: value for key, value in config_data(config).items() if value != defaults[key]}
    if config.audits and config.audits.by == "auto":  # the first release had no such option
        del keys["audit"]["by"]
    return keys


_defaults = cache(migrations.values_left_out_of_cell_names)


def _fingerprint(keys: dict[str, Any], facts: dict[str, str], imported: list[Path]) -> str:
    files = [_file_digest(text) for text in (*_texts(keys), *map(str, imported))]
    return blake3(json.dumps([keys, facts, files], sort_keys=True).encode()).hexdigest()[:12]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


@cache
def _file_digest(text: str) -> str | None:
    path = _file_named(text)
    return None if path is None else blake3().update_mmap(path).hexdigest()


def _imported(text: str) -> list[Path]:
    """A plug-in of torch's own, such as a loss, is not followed into the rest of torch."""
    source, path = text.rpartition(":")[0], _file_named(text)
    package = source if source in sys.modules and not source.startswith(("torch.", "torchvision.")) else ""
    is_followed = source and path and (package or source.endswith(".py"))
    return imported_files(path, package) if path and is_followed else []


@cache
def _file_named(text: str) -> Path | None:
    """Find the file that a value names, as a path, as `file.py:attribute` or as `module:attribute`."""
    source = text.rpartition(":")[0]
    paths = (text, source, getattr(sys.modules.get(source), "__file__", None) or "")
    return next((Path(path) for path in paths if os.path.isabs(path) and os.path.isfile(path)), None)
