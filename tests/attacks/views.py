"""Builds attacks and what they know, without a run."""

from functools import cache

from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.base import Setting
from quorumsgd.attacks.custom import build_attack
from quorumsgd.config.plugin import Plugin
from quorumsgd.data.digits import digits
from quorumsgd.registry import ATTACKS

data = cache(digits)


def attack(name, **options):
    entry = ATTACKS.find(name, "attack")
    return build_attack(entry, entry.read(options, "attack"))


def setting(workers=4, attackers=1, rule="average"):
    return Setting(workers, attackers, attackers, Chain.build([Plugin(rule)], attackers), data())
