"""All that is known of what earlier releases stored.

A config's `format` says whose defaults its unset keys have. A run or a grid keeps the format that it began with.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from quorumsgd.config.load import load_config
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import FORMAT, Config
from quorumsgd.errors import InputError
from quorumsgd.record.layout import CONFIG

log = logging.getLogger("quorumsgd")

# By config key and plug-in, the defaults of format 1 for options that have others now, or that it did not have.
OPTIONS_OF_FORMAT_1: dict[str, dict[str, dict[str, Any]]] = {}


def with_defaults_of_its_format(config: Config) -> Config:
    if config.format == FORMAT:
        return config
    changes: dict[str, Any] = {}
    if config.worker_momentum is None:
        changes["worker_momentum"] = 0.9
    if config.optimizer.is_named("auto"):
        changes["optimizer"] = Plugin("sgd", config.optimizer.options)
    if config.scale_targets == "auto":
        changes["scale_targets"] = False
    if config.min_f is None:
        changes["min_f"] = config.f if config.transport == "grpc" else 0
    return config.model_copy(update=changes)


def as_it_began(config: Config, stored_config: Path) -> Config:
    """Return the config for a resume: what it leaves unset has the defaults that the stored run began with."""
    if not stored_config.exists():
        return config
    stored = load_config(stored_config)
    if stored.format == FORMAT:
        return config
    log.info(f"the run began with format: {stored.format}, and keeps those defaults.")
    config = config.model_copy(update={"format": stored.format})
    is_auto = len(config.rule) == 1 and config.rule[0].is_named("auto")
    if is_auto and [stage.name for stage in stored.rule] == ["reputation"]:  # what `auto` meant in the first release
        config = config.model_copy(update={"rule": stored.rule})
    return config


def format_of_grid(out: Path) -> dict[str, int]:
    """Return the key that gives new cells the defaults of the stored ones, so that all can be compared."""
    for path in sorted(out.glob(f"cells/*/{CONFIG}")):
        with suppress(InputError):  # a damaged cell says nothing
            version = load_config(path).format
            if version == FORMAT:
                return {}
            log.info(f"the grid began with format: {version}, and keeps those defaults. A new --out has today's.")
            return {"format": version}
    return {}
