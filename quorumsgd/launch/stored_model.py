"""Finds a stored model: a run's final one, its best one or a checkpoint's, a site's copy, or an export."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from quorumsgd.config.load import apply_override, load_config, read_mapping
from quorumsgd.config.schema import Config
from quorumsgd.data.fingerprint import FROZEN
from quorumsgd.data.own_files import names_rank
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.errors import Diverged, InputError
from quorumsgd.plan.chosen_plugin import choose
from quorumsgd.plan.identity import contents
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.survey import on_this_host
from quorumsgd.record.agreement import read_agreement
from quorumsgd.record.best import BEST
from quorumsgd.record.checkpoint import Checkpoint, sound_checkpoints
from quorumsgd.record.layout import CARD, CONFIG, MODEL, SUMMARY, refuse_a_shards_folder, results_folder
from quorumsgd.record.migrations import upgraded_checkpoint
from quorumsgd.record.model_file import load_model
from quorumsgd.record.quality import shortcomings
from quorumsgd.record.summary import read_summary
from quorumsgd.registry import DATASETS, METHODS
from quorumsgd.system.files import strict_json
from quorumsgd.traits import Trait

log = logging.getLogger("quorumsgd")

# The keys on which a model and its scores depend.
SCORED_BY = (
    *("format", "model", "start_from", "loss", "scale_targets", "metrics", "method"),
    *("data", "validation", "seed", "batch", "eval_batch"),
    *("device", "threads", "deterministic"),
)


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    step: int | None
    file: Path | None  # None for a checkpoint

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """For a file it is the newest, which describes the data. Finding it reads every checkpoint."""
        checkpoints = sound_checkpoints(self.folder / "checkpoint")
        return next((each for each in checkpoints if self.file or each.step == self.step), None)

    def plan(self, overrides: Sequence[str] = ()) -> Plan:
        """Return a plan whose learner has the model."""
        stored = self._stored_keys()
        keys = dict(stored)
        for override in overrides:
            apply_override(keys, override)
        unfit = sorted(keys.keys() - set(SCORED_BY))
        if unfit:
            raise InputError(f"--set {unfit[0]} changes no score. Set one of: {', '.join(SCORED_BY)}.")
        plan = self._on_other_data(stored, keys) if keys["data"] != stored["data"] else self._prepare(keys)
        description = self._description()
        if keys["data"] == stored["data"] and description and _differ(description["notes"], plan.data.notes):
            raise InputError(
                f"the data of {self.folder} has changed, and would be scaled or numbered otherwise than in training.\n"
                "Name the file to score with --set data.test=FILE."
            )
        if self.file is not None:
            load_model(plan.learner.model, self.file, "model")
            return plan
        assert self.checkpoint is not None
        checkpoint = upgraded_checkpoint(self.checkpoint, plan.learner, plan.data)
        then, now = checkpoint.state["facts"], contents(plan)
        for fact in ("parameters", FROZEN):
            if fact in then and then[fact] != now.get(fact):
                raise InputError(f"the model is not that of {checkpoint.folder}: {fact} differs. Undo the change.")
        plan.learner.load(checkpoint.model())
        return plan

    def report_how_the_run_ended(self) -> None:
        """Raise if this is the model that diverged, and warn of whatever else speaks against it."""
        if not (self.folder / SUMMARY).exists():
            return
        summary = read_summary(self.folder)
        is_last = self.step == summary["steps"]
        if self.file and self.file.stem == "plain" and summary.get("chosen") == "guarded":
            if summary["plain_ended_at"] is not None:
                raise Diverged(f"{self.file} is of no use, since {summary['chosen_since']}. Name the folder alone.")
            if summary["vetoed_by"]:
                log.warning(f"the run has not chosen this model, since {summary['chosen_since']}.")
        if summary["status"] == "diverged":
            text = f"the run in {self.folder} diverged at step {summary['steps']}"
            if is_last:
                has_earlier = (self.folder / BEST).exists() or self.checkpoint and self.checkpoint.step != self.step
                advice = "Take an earlier one with --best or --step." if has_earlier else "Lower the learning rate."
                raise Diverged(f"{text}, so this model is of no use. {advice}")
            log.warning(f"{text}, after this model.")
        for shortcoming in shortcomings(summary) if is_last else ():
            log.warning(f"{shortcoming}.")

    def _stored_keys(self) -> dict[str, Any]:
        if not (self.folder / CONFIG).exists():
            raise InputError(f"{self.folder} holds a model without its run. Name the run, or use `quorumsgd predict`.")
        config = load_config(self.folder / CONFIG)
        keys = {key: value for key, value in read_mapping(self.folder / CONFIG).items() if key in SCORED_BY}
        method: Any = METHODS.find(config.method.name, "method").factory
        if method.traits.offers(Trait.LABELS):
            keys.pop("method", None)  # only a GAN's method has a part in its scores
        return keys | ({"start_from": None, "scale_targets": False} if self.file else {})

    def _description(self) -> dict[str, Any] | None:
        return self.checkpoint.state["data"] if self.checkpoint else None

    def _prepare(self, keys: dict[str, Any]) -> Plan:
        return prepare(_config(keys), conduct=partial(on_this_host, stored=read_agreement(self.folder)))

    def _on_other_data(self, stored: dict[str, Any], keys: dict[str, Any]) -> Plan:
        """One of the user's files is scored whole, with the scaling and the classes of the training."""
        keys = keys | {"validation": 0}
        config, before = _config(keys), _config(stored).data
        entry = choose(DATASETS, config.data, "data", ()).entry
        if not (entry.built_in and "private" in entry.parameters):
            return self._prepare(keys)
        place = "root" if "root" in entry.parameters else "path"
        is_new_test = config.data.options.get("test") not in (None, before.options.get("test"))
        scored = config.data.options["test" if is_new_test else place]
        if names_rank(scored) or not is_new_test and scored == before.options.get(place):
            return self._prepare(keys)
        trained = self._description() or self._prepare(stored).data.description()
        terms = Agreement(**{key: value for key, value in trained.items() if key != "digest"})
        data = {**config.data.options, "name": config.data.name, "private": True, "test": scored}
        return prepare(_config(keys | {"data": data}), conduct=lambda survey: survey.sites.on_server(terms))


def find_model(path: Path, best: bool, step: int | None) -> StoredModel:
    """`path` is the folder of a run, a site's copy or an export, or a checkpoint or model file in one."""
    path, name = path.absolute(), BEST if best else MODEL
    if (named := re.fullmatch(r"step-([0-9]+)", path.name)) and path.parent.name == "checkpoint":
        path, step = path.parent.parent, int(named[1])
    elif path.suffix == ".safetensors":
        path, name = path.parent, path.name
    else:
        path = results_folder(path)
    is_run = (path / CONFIG).is_file()
    if not is_run and not (path / CARD).is_file():
        if (path / "preprocessing.json").exists():
            raise InputError(f"{path} is an export of an earlier release, and has no {CARD}. Export its run again.")
        refuse_a_shards_folder(path)
        raise InputError(f"{path} holds no run. Name the --out folder of one.")
    summary = read_summary(path) if (path / SUMMARY).exists() else {}
    if name != MODEL:
        if not (path / name).exists():
            advice = "Train with keep_best, or leave out --best." if name == BEST else "Name the folder alone."
            raise InputError(f"{path} has no {name}. {advice}")
        return StoredModel(path, (summary.get("best") or {}).get("step") if name == BEST else None, path / name)
    if step is None and (summary or not is_run):
        return StoredModel(path, summary.get("steps"), path / MODEL)
    stored = StoredModel(path, step, None)
    if stored.checkpoint is None:
        steps = ", ".join(str(each.step) for each in sound_checkpoints(path / "checkpoint"))
        has = f"checkpoints of the steps {steps}. Evaluate or export one with --step." if steps else "no checkpoint."
        lack = "has not finished" if step is None else f"has no checkpoint of step {step}"
        raise InputError(f"{path} {lack}. It has {has}")
    return stored


def _config(keys: dict[str, Any]) -> Config:
    return load_config(keys | {"workers": 1, "transport": "inprocess"})


def _differ(stored: Mapping[str, Any], notes: Mapping[str, Any]) -> bool:
    """How the classes are spelled changes no score."""
    anyhow = {"spellings": None}
    return bool({**stored, **anyhow} != json.loads(strict_json({**notes, **anyhow})))
