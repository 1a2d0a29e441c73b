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
from quorumsgd.bench.sources import stamp_of
from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.schema import Config
from quorumsgd.data.first_fingerprints import first_fingerprints
from quorumsgd.errors import InputError
from quorumsgd.plan.added_options import OptionNames, option_names, plugins_in, without_added_options
from quorumsgd.plan.identity import FROZEN, UNSAVED, contents
from quorumsgd.plan.prepare import Plan
from quorumsgd.record.migrations import as_format_1_stored_it, corrected_since_format_1, with_defaults_of_its_format

_NUMBER = re.compile(rb" [-+.e0-9]+$", re.MULTILINE)  # as a value in YAML


def cell_folder(plan: Plan, out: Path) -> str:
    """Return the folder under `out`. One that was made before a plug-in gained an option keeps its name."""
    config, keys = plan.config, _keys_of(plan.config)
    label = re.sub(r"[^\w+-]+", "_", f"{plan.chain.name[-40:]}-{config.attack_name[-40:]}", flags=re.ASCII)
    stem, imported = f"cells/{label}-{config.seed}", [path for text in _texts(keys) for path in _imported(text)]
    facts = {**contents(plan), **plan.own_data}
    newest = f"{stem}-{_fingerprint(keys, facts, imported)}"
    if (out / newest).exists():
        return newest
    spellings = [(config, facts, imported), *_spellings_of_format_1(plan, imported)]
    for known in _stored_options(out).get(_plugin_names(config), ()):
        for spelled, its_facts, hashed in spellings:
            folder = f"{stem}-{_fingerprint(_keys_of(without_added_options(spelled, known)), its_facts, hashed)}"
            if (out / folder).exists() and (hashed or _are_older(imported, out / folder / "config.yaml")):
                return folder
    return newest


def _spellings_of_format_1(plan: Plan, imported: list[Path]) -> list[tuple[Config, dict[str, str], list[Path]]]:
    if plan.config.format > 1 or corrected_since_format_1(plan.config):
        return []
    facts = contents(plan) | first_fingerprints(plan.data)
    # The first release did not look at what never trains, nor at what a plug-in imports.
    first_facts = {name: fact for name, fact in facts.items() if name not in (FROZEN, UNSAVED)}
    return [
        (config, its_facts, hashed)
        for config in (plan.config, as_format_1_stored_it(plan.config))
        for its_facts, hashed in ((facts, imported), (facts, []), (first_facts, []))
    ]


def source_stamps(config: Config) -> dict[str, int]:
    """Of a cell's code, data and model. Another file that an option names may be one that a plug-in writes."""
    keys = _keys_of(config)
    code = [path for text in _texts(keys) for path in (_file_named(text), *_imported(text)) if path]
    read = [path for text in _texts([keys.get("data"), keys.get("model")]) if (path := _file_named(text))]
    return {str(path): _first_stamp(path) for path in (*(path for path in code if path.suffix == ".py"), *read)}


_first_stamp = cache(stamp_of)  # as the digests are


def _are_older(files: list[Path], other: Path) -> bool:
    return all(other.exists() and file.stat().st_ctime < other.stat().st_mtime for file in files)


@cache
def _stored_options(out: Path) -> dict[tuple[str, ...], list[OptionNames]]:
    """For each set of plug-ins in the stored cells, which options they have been stored with."""
    stored: dict[tuple[str, ...], list[OptionNames]] = {}
    seen = set()
    for path in sorted(out.glob("cells/*/config.yaml")):
        with suppress(InputError, OSError):  # a damaged cell is not reused
            if (outline := hash(_NUMBER.sub(b"", path.read_bytes()))) in seen:
                continue  # parsing each of thousands would take a minute
            seen.add(outline)
            config = load_config(path)
            spellings = stored.setdefault(_plugin_names(config), [])
            if (names := option_names(config)) not in spellings:
                spellings.append(names)
    return stored


def _plugin_names(config: Config) -> tuple[str, ...]:
    """A chain without options is stored as one name, `a+b`."""
    return tuple(name for _, plugin in plugins_in(config) for name in plugin.name.split("+"))


def _keys_of(config: Config) -> dict[str, Any]:
    """Keys at their default are left out, so that a key that a later release adds renames no cell.

    A default changes only with the format, so that is kept.
    """
    defaults = _defaults(config.format) | {"format": 1}
    return {key: value for key, value in config_data(config).items() if value != defaults[key]}


@cache
def _defaults(version: int) -> dict[str, Any]:
    return config_data(with_defaults_of_its_format(Config(format=version)))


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
    return None if (path := _file_named(text)) is None else blake3().update_mmap(path).hexdigest()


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
