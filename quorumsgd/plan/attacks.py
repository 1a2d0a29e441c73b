"""Finds a config's attacks, reads when and by whom each is run, and checks them against the job."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from quorumsgd.attacks.base import Attack, Setting
from quorumsgd.attacks.campaign import Campaign, Campaigns, Window
from quorumsgd.attacks.custom import build_attack
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.config.attackers import COUNT, attack_counts
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Job, Method
from quorumsgd.models.gan import Gan
from quorumsgd.plan.chosen_plugin import choose, warn_if_state_has_a_default
from quorumsgd.registry import ATTACKS
from quorumsgd.registry.options import Count, Option

log = logging.getLogger("quorumsgd")

TIMING = {
    option.name: option
    for option in (Option("start", Count, 1), Option("stop", Count | None, None), Option("every", Count, 1))
}


@dataclass(frozen=True)
class ChosenAttack:
    plugin: Plugin  # as the resolved config holds it
    attack: Attack
    window: Window


def choose_attacks(config: Config) -> list[ChosenAttack]:
    return [choose_attack(config, place) for place in range(len(config.attacks))]


def choose_attack(config: Config, place: int) -> ChosenAttack:
    """A plug-in that has an option `start`, `stop` or `every` keeps it for itself."""
    plugin, is_listed = config.attacks[place], not isinstance(config.attack, Plugin)
    key = f"attack.{place}" if is_listed else "attack"
    entry, own, common = ATTACKS.find(plugin.name, key, config._folders), {}, {}
    for name, value in plugin.options.items():
        is_own, spelling = entry.option(name) is not None, name.lower()
        if spelling == COUNT.name and is_listed:
            common[spelling] = COUNT.read(value, f"{key}.count")
        elif spelling == COUNT.name and not is_own:
            raise InputError("attack.count is for a list of attacks. For one attack, set attackers.")
        elif spelling in TIMING and not is_own:
            common[spelling] = TIMING[spelling].read(value, f"{key}.{spelling}")
        else:
            own[name] = value
    chosen = choose(ATTACKS, Plugin(plugin.name, own), key, config._folders)
    warn_if_state_has_a_default(key, entry, chosen.arguments)
    attack = build_attack(chosen.entry, chosen.arguments)
    window = Window(**{name: value for name, value in common.items() if name in TIMING})
    if window.stop is not None and window.stop < window.start:
        raise InputError(f"{key}.stop is {window.stop}, before its start at {window.start}. Set it to that or more.")
    common = {name: value for name, value in common.items() if name not in TIMING or value != TIMING[name].default}
    return ChosenAttack(Plugin(entry.name, {**chosen.plugin.options, **common}), attack, window)


def resolved_attack(config: Config, chosen: Sequence[ChosenAttack]) -> Plugin | tuple[Plugin, ...]:
    return chosen[0].plugin if isinstance(config.attack, Plugin) else tuple(each.plugin for each in chosen)


def campaigns_of(job: Job, method: Method, chosen: Sequence[ChosenAttack], facts: ModelFacts | None) -> Campaigns:
    counts, common, campaigns = attack_counts(job.config), _setting(job, method, facts), []
    for each, count, first in zip(chosen, counts, accumulate(counts, initial=0), strict=False):
        setting = replace(common, attackers=count, first=first)
        harmless = each.attack.check(setting) if count else None
        if count and each.window.start > job.config.steps:
            harmless = f"it starts after the last step. Set its start to {job.config.steps} or less."
        if harmless:
            log.warning(f"attack {each.plugin.name} changes next to nothing: {harmless}")
        campaigns.append(Campaign(each.attack, setting, each.window))
    return Campaigns(tuple(campaigns))


def _setting(job: Job, method: Method, facts: ModelFacts | None) -> Setting:
    config = job.config
    lengths = {length for form in method.forms(job).values() for length in form.segments.values()}
    draws = method.batches_per_round(config.workers) // method.rows_per_round(config.workers)
    return Setting(
        config.workers,
        config.attackers,
        config.rule_f,
        job.chain,
        job.data,
        config.seed,
        config.deadline,
        has_buffers=bool(job.initial.statistics),
        rows_fit_model=lengths == {job.initial.size} and not isinstance(job.initial.model, Gan),
        steps=config.steps,
        audit_tolerance=config.audits.tolerance if config.audits else 0,
        model=facts,
        batches_per_step=max(1, draws) * config.accumulate,
    )
