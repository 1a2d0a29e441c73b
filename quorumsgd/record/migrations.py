"""All that is known of what earlier releases stored. Readers pass what they have read through here.

A config's `format` says whose defaults its unset keys have. A run or a grid keeps the format that it began with.
The commands that follow a deployed job import this file, so it imports torch only where it needs it.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import FORMAT, Config
from quorumsgd.errors import InputError
from quorumsgd.record.layout import CONFIG, MODEL
from quorumsgd.registry import METRICS, REGISTRY_OF_KEY, RULES, normalise

if TYPE_CHECKING:
    from torch import Tensor

    from quorumsgd.compute.learner import Learner
    from quorumsgd.data.samples import Data, Samples
    from quorumsgd.record.checkpoint import Checkpoint

log = logging.getLogger("quorumsgd")

_TEXT_OF_FORMAT_1: dict[str, Any] = {"check_labels": False, "special_tokens": False, "is_table": False, "length": 128}
_TEXT_OF_FORMAT_1 |= {"completion": None, "encoding": ["cp1252"]}
# By config key and plug-in, the options whose default format 2 has changed or added, as format 1 had them.
_OPTIONS_OF_FORMAT_1: dict[str, dict[str, dict[str, Any]]] = {
    "rule": {"robust_lr": {"threshold": None}},
    "method": {"diloco": {"inner": "adamw", "cut_short": True, "keep_inner_state": True}},
    "data": {"text": _TEXT_OF_FORMAT_1} | {name: {"keep_index": True} for name in ("csv", "table", "parquet")},
    "metrics": {name: {"average": "macro"} for name in ("f1", "precision", "recall", "average_precision")},
}
for _name in ("csv", "table", "parquet"):
    _OPTIONS_OF_FORMAT_1["data"][_name] |= {"named_index": False, "encoding": ["cp1252"]}
_OPTIONS_OF_FORMAT_1["data"]["image_folder"] = {
    "suffixes": [".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"],
    "pixel_range": None,
}
# Until checkpoint format 2, these rules and attacks differed from their authors' code.
_CORRECTED = frozenset({"lasa", "signguard", "zeno", "foolsgold", "fldetector", "neurotoxin", "poisonedfl"})
_REGISTRIES = REGISTRY_OF_KEY | {"rule": RULES, "model_rule": RULES, "metrics": METRICS}

Place = tuple[str, int]  # a config key, and the place in its chain or list
OptionNames = Mapping[Place, frozenset[str]]
CellFolder = Callable[[Config, dict[str, str], list[Path]], Path]  # of a config, its fingerprints and imported files


# Configs


def with_defaults_of_its_format(config: Config) -> Config:
    if config.method.is_named("dp_fedavg"):
        unset = "auto" if config.format == 1 else None
        if config.method.options.get("secret", unset) == "auto":
            config = _with_secret(config, config.format > 1 or config.cluster is not None)
    if config.format == FORMAT:
        return config
    changes: dict[str, Any] = {
        "rule": tuple(_with_former_options(config, "rule", stage) for stage in config.rule),
        "method": _with_former_options(config, "method", config.method),
        "data": _with_former_options(config, "data", config.data),
        "metrics": tuple(_with_former_options(config, "metrics", metric) for metric in config.metrics),
    }
    if config.audit == "auto":
        changes["audit"] = None
    if config.has_default_rule and (config.f or config.audits):  # `auto` was a rule then, also beside an audit
        changes["rule"] = (Plugin("scaled_caf" if config.f else "average"),)
    if config.worker_momentum is None:
        changes["worker_momentum"] = 0.9
    if config.optimizer.is_named("auto"):
        changes["optimizer"] = Plugin("sgd", config.optimizer.options)
    if config.scale_targets == "auto":
        changes["scale_targets"] = False
    if config.min_f is None:
        changes["min_f"] = config.f if config.transport == "grpc" else 0
    return config.model_copy(update=changes)


def goes_by_its_test_set(config: Config) -> bool:
    """Format 1 took the classes and the scaling of private data from the server's test set."""
    return config.format == 1


def earlier_auto_of_the_hook(owner: str) -> str | None:
    """Return the rule of a state of the DDP hook, if that is what `auto` meant in release 0.1.0."""
    return next((rule for rule in ("scaled_caf", "average") if owner.startswith(f"rule {rule} on ")), None)


def counts_batches_alike(config: Config) -> bool:
    """Format 1 gave each batch the same weight, however many labels it had."""
    return config.format == 1


def ignores_the_pretrained_facts(config: Config) -> bool:
    """Format 1 sorted the classes, padded as the tokenizer does, and knew no encoder-decoder models."""
    return config.format == 1


def _with_secret(config: Config, secret: bool | str) -> Config:
    return config.model_copy(update={"method": Plugin(config.method.name, {**config.method.options, "secret": secret})})


def _former_options(config: Config, key: str, plugin: Plugin) -> dict[str, Any]:
    """Return the defaults that this config's format had for a plug-in, where they are not today's."""
    if config.format == FORMAT:
        return {}
    last_stage = Plugin(plugin.name.rpartition("+")[2])
    by_name = _OPTIONS_OF_FORMAT_1.get(key, {})
    return next((options for name, options in by_name.items() if last_stage.is_named(name)), {})


def _with_former_options(config: Config, key: str, plugin: Plugin) -> Plugin:
    given, former = set(map(normalise, plugin.options)), _former_options(config, key, plugin)
    unset = {name: value for name, value in former.items() if normalise(name) not in given}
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


def plugins_in(config: Config) -> Iterator[tuple[Place, Plugin]]:
    for key in _REGISTRIES:
        value = getattr(config, key)
        for place, plugin in enumerate(value if isinstance(value, tuple) else [value]):
            yield (key, place), plugin


def option_names(stored: Config) -> OptionNames:
    return {place: frozenset(plugin.options) for place, plugin in plugins_in(stored)}


def as_stored_with(config: Config, known: OptionNames) -> Config:
    """Return a resolved config as it was written when its plug-ins had only the known options, so that both compare.

    An option that a plug-in has gained since is left out, unless it differs from its default.
    """
    changes: dict[str, Any] = {}
    for (key, place), plugin in plugins_in(config):
        names = known.get((key, place), frozenset())
        defaults = _REGISTRIES[key].find(plugin.name, key, config._folders).defaults if plugin.options else {}
        defaults = defaults | _former_options(config, key, plugin)
        added = defaults.keys() - names
        kept = {name: value for name, value in plugin.options.items() if name not in added or value != defaults[name]}
        if key == "attack" and "start" in names:  # the attacks on the wire spelled out its default
            kept.setdefault("start", 1)
        is_chain = isinstance(getattr(config, key), tuple)
        changes[key] = (*changes.get(key, ()), Plugin(plugin.name, kept)) if is_chain else Plugin(plugin.name, kept)
    return config.model_copy(update=changes)


# Checkpoints


def upgraded_state(version: int, state: dict[str, Any], parts: Collection[str]) -> dict[str, Any]:
    """Fill in what a checkpoint's manifest may lack."""
    if version > 1:
        return state
    config = state["config"]
    added: dict[str, Any] = {"lowest_f": config["f"], "steps_below_f": 0, "data": None, "own_data": {}}
    return _filled_in(state, added | {"complete": len(parts) > config["workers"]})


def upgraded_checkpoint(checkpoint: "Checkpoint", learner: "Learner", data: "Data") -> "Checkpoint":
    """Finish the upgrade with what only the job can tell: its buffers, and the fingerprints that it has today."""
    if checkpoint.format > 1:
        return checkpoint
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from quorumsgd.data.fingerprint import FROZEN, digest_of

    facts, today = dict(checkpoint.state["facts"]), data.fingerprints()
    for name, fingerprint in first_fingerprints(data).items():
        if facts[name] == fingerprint:
            facts[name] = today[name]
    frozen = learner.frozen()
    if frozen and FROZEN not in facts:  # the first release did not record them, but its finished model has them
        with suppress(OSError, SafetensorError, KeyError):
            saved = load_file(checkpoint.folder.parent.parent / MODEL)
            facts[FROZEN] = digest_of({name: saved[name] for name in frozen})
    initial = {name: buffer.clone() for name, buffer in learner.model.named_buffers() if name in learner.buffer_names}
    upgrade = partial(_with_all_buffers, initial, learner.statistics)
    return replace(checkpoint, state=checkpoint.state | {"facts": facts}, upgrade_tensors=upgrade)


def _with_all_buffers(
    initial: "dict[str, Tensor]", statistics: Collection[str], tensors: "dict[str, Tensor]"
) -> "dict[str, Tensor]":
    """The first release saved only the buffers that training was seen to change. The others are as they began."""
    import torch

    for key in [key for key in tensors if key == "buffers" or key.endswith("discriminator.buffers")]:
        module = "" if key == "buffers" else "discriminator."  # of which a worker of md_gan keeps its own
        parts = {name: each.flatten().to(tensors[key]) for name, each in initial.items() if name.startswith(module)}
        if len(tensors[key]) < sum(map(len, parts.values())):
            lengths = {name: len(part) for name, part in parts.items() if name in statistics}
            parts.update(zip(lengths, tensors[key].split(list(lengths.values())), strict=True))
            tensors[key] = torch.cat(list(parts.values()))
    return tensors


def first_fingerprints(data: "Data") -> dict[str, str]:
    """Those of format 1 cover the targets and about 32 rows, and of a user's data set only the labels."""
    import numpy as np

    from quorumsgd.data.samples import Labelled

    def of(samples: "Samples") -> str:
        if isinstance(samples, Labelled):
            some = samples.stored(np.arange(0, len(samples), max(1, len(samples) // 32)))
            content = samples.targets.tobytes() + some.numpy().tobytes()
        else:
            content = b"" if samples.labels is None else samples.labels.tobytes()
        return f"{len(samples)} samples, {hashlib.sha256(content).hexdigest()[:12]}"

    return {"training data": "each worker's own" if data.train is None else of(data.train), "test data": of(data.test)}


def warn_of_corrections(checkpoint: "Checkpoint", config: Config) -> None:
    if checkpoint.format > 1:
        return
    for name in _corrected(config):
        log.warning(f"{name} has been corrected since this checkpoint, so the steps from here on use the new formula.")


def _corrected(config: Config) -> list[str]:
    names = {name for plugin in (*config.rule, *config.attacks) for name in plugin.name.split("+")}
    return sorted(names & _CORRECTED)


# Grids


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


def values_left_out_of_cell_names(version: int) -> dict[str, Any]:
    """Return a format's defaults. They change only with the format, so every format but the first is in the name."""
    return config_data(with_defaults_of_its_format(Config(format=version))) | {"format": 1}


def cell_of_format_1(
    config: Config, facts: dict[str, str], data: "Data", imported: list[Path], folder_of: CellFolder
) -> Path | None:
    """Find a stored cell under any of the names that it has had, unless its result would differ today."""
    if config.format > 1 or _corrected(config):
        return None
    from quorumsgd.data.fingerprint import FROZEN, UNSAVED

    configs = [config]
    if config.method.is_named("dp_fedavg") and not config.method.options["secret"]:
        configs.append(_with_secret(config, "auto"))
    facts = facts | first_fingerprints(data)
    # The first release did not look at what never trains, nor at what a plug-in imports.
    first_facts = {name: fact for name, fact in facts.items() if name not in (FROZEN, UNSAVED)}
    for spelled, (its_facts, hashed) in product(configs, [(facts, imported), (facts, []), (first_facts, [])]):
        folder = folder_of(spelled, its_facts, hashed)
        if folder.exists() and (hashed or _are_older(imported, folder / CONFIG)):
            return folder
    return None


def _are_older(files: list[Path], other: Path) -> bool:
    return all(other.exists() and file.stat().st_ctime < other.stat().st_mtime for file in files)


# A run's other files


def upgraded_summary(summary: dict[str, Any]) -> dict[str, Any]:
    if "epsilon" in summary and not summary["secret_noise"]:  # seeded noise promises nothing
        summary = summary | {"epsilon": None}
    added = {"banned": None, "weight": None, "cut_short": 0, "missed": 0, "afresh": 0, "seconds": None, "scores": None}
    added |= {"difference": None}
    workers = [_filled_in(worker, added) for worker in summary["workers"]]
    return _filled_in(summary, {"defence": None, "audits": None, "undone_steps": 0}) | {"workers": workers}


def _filled_in(stored: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    return stored | {key: value for key, value in added.items() if key not in stored}


def upgraded_mlflow_record(record: dict[str, Any]) -> dict[str, Any]:
    """One that has only the run's id was written by a release that sent all steps before each checkpoint."""
    return _filled_in(record, {"step": math.inf, "has_parameters": True, "store": None})


def upgraded_deploy_record(record: dict[str, Any]) -> dict[str, Any]:
    """That of a submitted Slurm job may have no cluster, and only what sbatch was asked for."""
    if record["kind"] == "slurm" and "id" in record:
        return _filled_in(record, {"cluster": _only_cluster(record["options"])})
    return record


def _only_cluster(options: Sequence[str]) -> str | None:
    named = [option.partition("=")[2] for option in options if option.startswith(("--cluster=", "--clusters="))]
    if not named or named[-1] == "all" or "," in named[-1]:
        return None
    return named[-1]
