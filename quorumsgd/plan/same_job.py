"""Whether a plan goes on with the run in a folder, or would alter its past."""

from dataclasses import replace
from operator import eq
from pathlib import Path
from typing import Any

from quorumsgd.config.load import config_data, load_config
from quorumsgd.config.schema import FREE, Config, keys_that_are
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import choose_device
from quorumsgd.plan.chosen_plugin import choose
from quorumsgd.plan.identity import audit_kind, contents, portable, text_of
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.recipe import schedule_of
from quorumsgd.record import migrations
from quorumsgd.record.checkpoint import Checkpoint
from quorumsgd.record.layout import CONFIG
from quorumsgd.registry import METHODS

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


def check_same_job(plan: Plan, folder: Path, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints in today's format, if the plan goes on from the first of them."""
    checkpoints = [migrations.upgraded_checkpoint(each, plan.learner, plan.data) for each in checkpoints]
    if checkpoints:
        _refuse(_changes_since(checkpoints[0], plan, folder), folder)
        migrations.warn_of_corrections(checkpoints[0], plan.config)
    elif (folder / CONFIG).exists():
        _refuse(_changed_keys(_stored_config(folder / CONFIG), plan), folder)
    return checkpoints


def _stored_config(source: Any) -> Config:
    return migrations.with_defaults_of_its_format(load_config(source))


def _refuse(changes: Changes, folder: Path) -> None:
    worded = "; ".join(f"{key} was {text_of(then)} and is now {text_of(now)}" for key, (then, now) in changes.items())
    if changes:
        raise InputError(
            f"cannot resume {folder}, since this would alter its past: {worded}.\n"
            "Undo the change, or start a new run with another --out."
        )


def _changes_since(checkpoint: Checkpoint, plan: Plan, folder: Path) -> Changes:
    before, steps = _stored_config(checkpoint.state["config"]), plan.config.steps
    if checkpoint.step > steps:
        raise InputError(f"steps is {steps}, but {folder} is at step {checkpoint.step}. Set it to that or more.")
    changes = _changed_keys(before, plan)
    if not changes and checkpoint.step == steps and plan.config.workers > before.workers:
        raise InputError(f"{folder} has made all its {steps} steps. Raise steps too, for the new workers.")
    changes = changes or _changed_facts(checkpoint, plan)  # which would only follow from a changed key
    changes = changes or _changed_method_rates(before, plan, checkpoint.step)
    return changes | _changed_rates(before, plan, checkpoint.step)


def _changed_keys(before: Config, plan: Plan) -> Changes:
    today = migrations.as_stored_with(plan.config, migrations.option_names(before))
    old, new = config_data(before), config_data(today)
    old["audit"], new["audit"] = audit_kind(before), audit_kind(today)
    for option in plan.method.own_rates(plan.job, 0):  # these are compared by their effect
        for keys in (old, new):
            if isinstance(keys["method"], dict):
                keys["method"].pop(option, None)
    if today.pools_shards and old["audit"] == new["audit"]:
        del old["f"]  # it only bounds the bans
    if plan.has_free_sites and new["workers"] > old["workers"]:
        del old["workers"]
    then = {key: portable(value) for key, value in old.items() if key not in keys_that_are(FREE)}
    return _differences(then, {key: portable(new[key]) for key in then})


def _changed_facts(checkpoint: Checkpoint, plan: Plan) -> Changes:
    own_data = {name: digest for name, digest in checkpoint.state["own_data"].items() if name in plan.own_data}
    return _differences(checkpoint.state["facts"] | own_data, provenance(plan)["facts"] | plan.own_data)


def _changed_rates(before: Config, plan: Plan, done: int) -> Changes:
    old_schedule = schedule_of(before.model_copy(update={"optimizer": plan.config.optimizer}))
    if all(old_schedule(earlier) == plan.job.schedule(earlier) for earlier in range(done)):
        return {}
    old, new = config_data(before), config_data(plan.config)
    if old["schedule"] != new["schedule"]:
        return {"schedule": (old["schedule"], new["schedule"])}
    return {"the schedule's length (fix it with schedule.steps)": (old["steps"], new["steps"])}


def _changed_method_rates(before: Config, plan: Plan, done: int) -> Changes:
    """For a method that is otherwise the same."""
    config = plan.config
    for option, rates in plan.method.own_rates(plan.job, done).items():
        old_method = choose(METHODS, before.method, "method", config._folders)()
        old_job = replace(plan.job, config=config.model_copy(update={"steps": before.steps}))
        if all(map(eq, old_method.own_rates(old_job, done)[option], rates)):
            continue
        key, old, new = f"method.{option}", getattr(old_method, option), getattr(plan.method, option)
        if old != new:
            return {key: (old, new)}
        return {f"the length of {key} (fix it with {key}.steps)": (before.steps, config.steps)}
    return {}


def _differences(then: dict[str, Any], now: dict[str, Any]) -> Changes:
    return {key: (value, now.get(key)) for key, value in then.items() if value != now.get(key)}
