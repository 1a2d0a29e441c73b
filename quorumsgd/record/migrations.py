"""What earlier releases stored, and the defaults that they had.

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
from quorumsgd.registry import normalise

log = logging.getLogger("quorumsgd")

# By config key and plug-in, the options whose default format 2 has changed or added, as format 1 had them.
_OPTIONS_OF_FORMAT_1: dict[str, dict[str, dict[str, Any]]] = {
    "rule": {"robust_lr": {"threshold": None}},
    "method": {"diloco": {"inner": "adamw", "cut_short": True}},
    "data": {"text": {"check_labels": False}} | {name: {"keep_index": True} for name in ("csv", "table", "parquet")},
    "metrics": {name: {"average": "macro"} for name in ("f1", "precision", "recall", "average_precision")},
}
# Until checkpoint format 2, these rules and attacks differed from their authors' code.
_CORRECTED = frozenset({"lasa", "signguard", "zeno", "foolsgold", "fldetector", "neurotoxin", "poisonedfl"})


def with_defaults_of_its_format(config: Config) -> Config:
    if config.format == FORMAT:
        return config
    changes: dict[str, Any] = {
        "rule": tuple(_with_former_options(config, "rule", stage) for stage in config.rule),
        "method": _with_former_options(config, "method", config.method),
        "data": _with_former_options(config, "data", config.data),
        "metrics": tuple(_with_former_options(config, "metrics", metric) for metric in config.metrics),
    }
    if config.worker_momentum is None:
        changes["worker_momentum"] = 0.9
    if config.optimizer.is_named("auto"):
        changes["optimizer"] = Plugin("sgd", config.optimizer.options)
    if config.scale_targets == "auto":
        changes["scale_targets"] = False
    if config.min_f is None:
        changes["min_f"] = config.f if config.transport == "grpc" else 0
    if config.method.is_named("dp_fedavg") and config.method.options.get("secret", "auto") == "auto":
        changes["method"] = Plugin(config.method.name, {**config.method.options, "secret": config.cluster is not None})
    return config.model_copy(update=changes)


def former_options(config: Config, key: str, plugin: Plugin) -> dict[str, Any]:
    """Return the defaults that this config's format had for a plug-in, where they are not today's."""
    if config.format == FORMAT:
        return {}
    last_stage = Plugin(plugin.name.rpartition("+")[2])
    by_name = _OPTIONS_OF_FORMAT_1.get(key, {})
    return next((options for name, options in by_name.items() if last_stage.is_named(name)), {})


def _with_former_options(config: Config, key: str, plugin: Plugin) -> Plugin:
    given = set(map(normalise, plugin.options))
    unset = {name: value for name, value in former_options(config, key, plugin).items() if normalise(name) not in given}
    if "positive" in given:  # format 1 had no such option, and it asks for the score of one class
        unset.pop("average", None)
    return Plugin(plugin.name, {**plugin.options, **unset})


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


def corrected_since_format_1(config: Config) -> list[str]:
    """Name the rules and attacks of a resolved config that computed something else for a checkpoint of format 1."""
    names = {name for plugin in (*config.rule, *config.attacks) for name in plugin.name.split("+")}
    return sorted(names & _CORRECTED)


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


def as_format_1_stored_it(config: Config) -> Config:
    """It left `secret` undecided in a resolved config, and cells are named after that."""
    if config.method.is_named("dp_fedavg") and not config.method.options["secret"]:
        return config.model_copy(update={"method": Plugin("dp_fedavg", {**config.method.options, "secret": "auto"})})
    return config
