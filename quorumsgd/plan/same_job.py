"""Whether a plan goes on with the run in a folder, or would alter its past."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.schema import FREE, Config, keys_that_are
from quorumsgd.data.first_fingerprints import first_fingerprints
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import choose_device
from quorumsgd.plan.added_options import option_names, without_added_options
from quorumsgd.plan.identity import FROZEN, contents, digest_of, on_or_off, portable, text_of
from quorumsgd.plan.prepare import Plan
from quorumsgd.plan.recipe import schedule_of
from quorumsgd.record.checkpoint import Checkpoint
from quorumsgd.record.layout import CONFIG
from quorumsgd.record.migrations import corrected_since_format_1, with_defaults_of_its_format
from quorumsgd.record.summary import MODEL

log = logging.getLogger("quorumsgd")

Changes = dict[str, tuple[Any, Any]]  # what each thing was, and what it is now


def provenance(plan: Plan) -> dict[str, Any]:
    """What a checkpoint records about the run that made it."""
    facts = contents(plan) | {"device": choose_device(plan.config.device).type}
    return {
        "config": config_data(plan.config),
        "facts": facts,
        "own_data": dict(plan.own_data),
        "data": plan.data.description(),
    }


def check_same_job(plan: Plan, folder: Path, checkpoint: Checkpoint | None) -> None:
    if checkpoint is None and not (folder / CONFIG).exists():
        return
    before = with_defaults_of_its_format(load_config(checkpoint.state["config"] if checkpoint else folder / CONFIG))
    changes = _changed_keys(before, plan)
    if checkpoint is not None:
        if checkpoint.step > plan.config.steps:
            raise InputError(
                f"steps is {plan.config.steps}, but {folder} is at step {checkpoint.step}. Set it to that or more."
            )
        if not changes and checkpoint.step == plan.config.steps and plan.config.workers > before.workers:
            raise InputError(
                f"{folder} has made all its {checkpoint.step} steps. Raise steps too, for the new workers."
            )
        changes = changes or _changed_facts(checkpoint, plan, folder)  # which would only follow from a changed key
        changes |= _changed_rates(before, plan, checkpoint.step)
    if changes:
        worded = "; ".join(
            f"{key} was {text_of(then)} and is now {text_of(now)}" for key, (then, now) in changes.items()
        )
        raise InputError(
            f"cannot resume {folder}, since this would alter its past: {worded}.\n"
            "Undo the change, or start a new run with another --out."
        )
    for name in corrected_since_format_1(plan.config) if checkpoint and checkpoint.format == 1 else ():
        log.warning(f"{name} has been corrected since this checkpoint, so the steps from here on use the new formula.")


def _changed_keys(before: Config, plan: Plan) -> Changes:
    old, new = config_data(before), config_data(without_added_options(plan.config, option_names(before)))
    for keys in (old, new):
        keys["audit"] = on_or_off(keys["audit"])
    if plan.has_free_sites and new["workers"] > old["workers"]:
        del old["workers"]
    then = {key: portable(value) for key, value in old.items() if key not in keys_that_are(FREE)}
    return _differences(then, {key: portable(new[key]) for key in then})


def _changed_facts(checkpoint: Checkpoint, plan: Plan, folder: Path) -> Changes:
    then, now = dict(checkpoint.state["facts"]), provenance(plan)["facts"]
    if checkpoint.format == 1:
        now |= first_fingerprints(plan.data)
    then |= {name: digest for name, digest in checkpoint.state.get("own_data", {}).items() if name in plan.own_data}
    now |= plan.own_data
    if FROZEN in now and FROZEN not in then:  # the first release did not record them, but its finished model has them
        with suppress(OSError, SafetensorError, KeyError):
            saved = load_file(folder / MODEL)
            then[FROZEN] = digest_of({name: saved[name] for name in plan.learner.frozen()})
    return _differences(then, now)


def _changed_rates(before: Config, plan: Plan, done: int) -> Changes:
    old_schedule = schedule_of(before.model_copy(update={"optimizer": plan.config.optimizer}))
    if all(old_schedule(earlier) == plan.job.schedule(earlier) for earlier in range(done)):
        return {}
    old, new = config_data(before), config_data(plan.config)
    if old["schedule"] != new["schedule"]:
        return {"schedule": (old["schedule"], new["schedule"])}
    return {"the schedule's length (fix it with schedule.steps)": (old["steps"], new["steps"])}


def _differences(then: dict[str, Any], now: dict[str, Any]) -> Changes:
    return {key: (value, now.get(key)) for key, value in then.items() if value != now.get(key)}
