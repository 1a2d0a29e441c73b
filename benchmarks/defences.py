"""The defences for private data on the standard test, against the whole registry of attacks.

It takes some hours on two cores, and the same command goes on where it stopped. `rules` sets some well-known
rules against a few attacks, in minutes. `rivals` shows which other rules have a lower worst case than `scaled_caf`.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.table import Table
from quorumsgd.aggregators.base import Rule
from quorumsgd.aggregators.chain import Chain
from quorumsgd.bench.grid import CASE, read_grid
from quorumsgd.bench.labels import label_of
from quorumsgd.bench.run import Bench
from quorumsgd.config.plugin import Plugin
from quorumsgd.registry import ATTACKS, RULES

STANDARD = read_grid(Path("standard"))
SHORT, LONG = STANDARD.axes[CASE]
GOALS = ("drift", "ascent", "decay", "backdoor")
STEERING = [name if goal == "drift" else {"name": name, "goal": goal} for name in ("edge", "cheat") for goal in GOALS]
# These only stop answering, so that the run is the one under `nan`, but for the wait.
ABSENT = ("crash", "silent", "slow")
LOOKALIKES = [[0, 2, 4, 6], [5, 7, 9]]
TIE = {"name": "tie", "groups": LOOKALIKES}
SWAYS = ["sway", {"name": "sway", "goal": "ascent"}, {"name": "sway", "goal": "tie", "groups": LOOKALIKES}]
SWAYS += [{"name": "sway", "spare_guarded": True}]
STRONGEST = ["none", *({"name": "edge", "goal": goal} for goal in ("ascent", "decay", "pixel_backdoor")), TIE]
STRONGEST += ["edge", "backdoor"]
REGISTRY = [
    *STRONGEST,
    *SWAYS,
    *STANDARD.axes["attack"].values(),
    *STEERING,
    *(entry.name for entry in ATTACKS.entries() if entry.name not in ABSENT),
]
PLAIN_BACKDOORS = ("backdoor", "dba", "neurotoxin")
AGAINST_RIVALS = ["edge", {"name": "edge", "goal": "decay"}, {"name": "edge", "power": 0}, "pair", "optimal_alie"]
AGAINST_RIVALS += ["poisonedfl", "reverse", "optimal_ipm", *REGISTRY]
COMPARED_RULES = ("scaled_caf", "reputation", "nnm+trimmed_mean", "median", "krum", "average")
COMPARED_ATTACKS = ("none", "sign_flip", "alie", "pair", "edge")


@dataclass(frozen=True)
class Setting:
    rule: str
    keys: dict[str, Any]
    length: str
    attacks: Sequence[Any]
    least_unattacked: float | None = None  # an accuracy
    least_worst: float | None = None


PRIVATE, BALANCED = {"audit": False}, {"balance_classes": True}
SETTINGS = {
    "voted": Setting("auto", PRIVATE, SHORT, REGISTRY, 82.3, 80),
    "voted-long": Setting("auto", PRIVATE, LONG, [*STRONGEST, *SWAYS], None, 82),
    "guarded": Setting("guarded", {}, SHORT, STRONGEST),
    "scaled_caf": Setting("scaled_caf", {}, SHORT, STRONGEST),
    "balanced": Setting("scaled_caf", BALANCED, SHORT, STRONGEST),
}
Means = dict[str, float]  # over the seeds, in percent, by attack


def measure(out: Path, keys: dict[str, Any], length: str, rule: str, attacks: Sequence[Any]) -> tuple[Means, Means]:
    """Return the accuracies, and the backdoors' success rates."""
    axes = {
        CASE: {length: STANDARD.axes[CASE][length]},
        "rule": {rule: rule},
        "attack": {label_of(attack): attack for attack in attacks},
        "seed": STANDARD.axes["seed"],
    }
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    base = {**STANDARD.base, "min_f": 0, **keys}  # or else a rule with no row to spare would halt under `nan`
    for cell in Bench(replace(STANDARD, base=base, axes=axes), out).run().cells:
        if not (outcome := cell.outcome(out)).summary:
            raise SystemExit(f"{out / cell.folder} is {outcome.status}: {outcome.detail}")
        for name in outcome.summary.keys() & {"accuracy", "attack_success_rate"}:
            scores[name][cell.point["attack"]].append(100 * outcome.summary[name])
    accuracy, success = (
        {attack: statistics.fmean(values) for attack, values in scores[name].items()}
        for name in ("accuracy", "attack_success_rate")
    )
    return accuracy, success


def settings(out: Path, names: Sequence[str]) -> int:
    measured = {}
    for name in names:
        setting = SETTINGS[name]
        clean = measure(out, {}, setting.length, "average", ["none"])[0]["none"]
        measured[name] = clean, *measure(out, setting.keys, setting.length, setting.rule, setting.attacks)
    table = Table("setting", "clean", "no attack", "worst case", "under", "backdoor", "informed backdoor")
    for name, (clean, accuracy, success) in measured.items():
        setting, worst = SETTINGS[name], min(accuracy, key=accuracy.__getitem__)
        plain = [rate for attack, rate in success.items() if attack.startswith(PLAIN_BACKDOORS)]
        informed = [rate for attack, rate in success.items() if not attack.startswith(PLAIN_BACKDOORS)]
        table.row(
            name,
            f"{clean:.1f}",
            table.against(accuracy["none"], setting.least_unattacked, at_least=True, digits=1),
            table.against(accuracy[worst], setting.least_worst, at_least=True, digits=1),
            worst,
            f"{max(plain):.1f}",
            f"{max(informed):.1f}" if informed else "",
        )
    return table.missed


def rules(out: Path) -> int:
    measured = {rule: measure(out, {}, SHORT, rule, COMPARED_ATTACKS)[0] for rule in COMPARED_RULES}
    table = Table("rule", *COMPARED_ATTACKS)
    for rule, accuracy in measured.items():
        table.row(f"`{rule}`", *(f"{accuracy[attack]:.1f}" for attack in COMPARED_ATTACKS))
    return table.missed


def rivals(out: Path) -> int:
    """One attack that takes a rule below `scaled_caf`'s worst case settles it, so the rest are not tried."""
    own = min(measure(out, {}, SHORT, "scaled_caf", STRONGEST)[0].values())
    singles = [entry.name for entry in RULES.entries() if issubclass(entry.factory, Rule)]
    found = {}
    for rule in (*singles, "arc+caf", "nnm+trimmed_mean"):
        keys = {"validation": 0.02} if "loss_after" in Chain.build([Plugin(rule)], 3).needs else {}
        for attack in {label_of(each): each for each in AGAINST_RIVALS}.values() if rule != "scaled_caf" else ():
            ((label, accuracy),) = measure(out, keys, SHORT, rule, [attack])[0].items()
            found[rule] = min(found.get(rule, (accuracy, label)), (accuracy, label))
            if accuracy < own:
                break
    table = Table("rule", "worst case found", "under")
    for rule, (accuracy, label) in sorted(found.items(), key=lambda item: item[1], reverse=True):
        table.row(rule, table.against(accuracy, round(own, 1), digits=1), label)
    return table.missed


def main() -> int:
    comparisons = {compare.__name__: compare for compare in (rules, rivals)}
    known = [*SETTINGS, *comparisons]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {' '.join(known)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/standard"))
    arguments = parser.parse_args()
    parts, out = arguments.parts or known, arguments.out.absolute()
    if unknown := set(parts) - set(known):
        parser.error(f"there is no part {min(unknown)}")
    names = [part for part in parts if part in SETTINGS]
    missed = settings(out, names) if names else 0
    return missed + sum(comparisons[part](out) for part in parts if part in comparisons)


if __name__ == "__main__":
    raise SystemExit(main())
