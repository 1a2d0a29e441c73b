"""How many workers attack, and how many of them with each attack."""

import logging

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.registry.options import Count, Option

log = logging.getLogger("quorumsgd")

COUNT = Option("count", Count, None)


def total_attackers(config: Config) -> int:
    if isinstance(config.attack, Plugin) and config.attack.is_named("none"):
        if config.attackers:
            log.warning(f"attackers is {config.attackers}, but attack is none, so nobody attacks.")
        return 0
    attackers = sum(attack_counts(config))
    if attackers >= config.workers:
        raise Infeasible(
            f"attackers is {attackers}, but workers is {config.workers}. Set attackers to {config.workers - 1} or less."
        )
    if attackers > config.f:
        log.warning(f"attackers is {attackers}, more than f={config.f}: the defence is not built to withstand that.")
    if not attackers:
        log.warning(f"attack is {config.attack_name}, but there are no attackers. Set f or attackers.")
    return attackers


def attack_counts(config: Config) -> list[int]:
    """Attacks without a `count` share the other attackers evenly, and the earlier ones get any that are left over."""
    total, key = (config.f, "f") if config.attackers is None else (config.attackers, "attackers")
    if isinstance(config.attack, Plugin):
        return [total]
    counts = [_count(attack, place) for place, attack in enumerate(config.attack)]
    counted, uncounted = sum(count or 0 for count in counts), counts.count(None)
    if config.attackers == 0 or not total and not counted:
        return [0] * len(counts)
    if not uncounted and config.attackers not in (None, counted):
        raise Infeasible(f"attackers is {total}, but the attacks' counts add up to {counted}. Remove attackers.")
    if uncounted and total < counted + uncounted:
        raise Infeasible(
            f"{key} is {total}, but the listed attacks need {counted + uncounted} attackers or more. "
            "Raise it, or give each attack a count."
        )
    shares = iter((total - counted + uncounted - 1 - place) // uncounted for place in range(uncounted))
    return [next(shares) if count is None else count for count in counts]


def _count(attack: Plugin, place: int) -> int | None:
    if attack.is_named("none"):
        raise InputError("attack lists none among others. Remove it: the workers that no attack counts are honest.")
    given = [value for name, value in attack.options.items() if name.lower() == COUNT.name]
    return int(COUNT.read(given[0], f"attack.{place}.count")) if given else None
