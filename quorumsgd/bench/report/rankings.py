"""The tables that compare the rules within one setting of a grid."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from quorumsgd.bench.record import VERIFIED
from quorumsgd.bench.report.course import COSTS
from quorumsgd.bench.report.maps import heat_map
from quorumsgd.bench.report.page import Part
from quorumsgd.bench.report.results import (
    SHUNNED,
    Results,
    Run,
    grouped,
    is_complete,
    worded,
)
from quorumsgd.bench.report.scales import PERCENT, Shades, Span
from quorumsgd.bench.report.scores import HIGHER, LOWER, SUCCESS_AT_STOP, SUCCESS_LATER
from quorumsgd.bench.report.table import Entry, Number, Table, with_best
from quorumsgd.record.summary import SUSPECT

MARKS = {"†": "a run diverged, and counts with its last score", "*": "some cells are missing, failed or infeasible"}
SUCCESS_MEANS = (
    "An attack's success is the % of the test samples of other classes that it sends to the attacker's class, "
    "at its last step."
)
FLAGGED_IF = {
    "audits": "an audit has banned it, or most of its replies were rejected",
    "weight": f"the rule's own weight for it averages below {SHUNNED} of an even share",
    "difference": f"its difference from the others ends above {SUSPECT}",
    "suspicion": f"its suspicion ends above {SUSPECT}",
}
LARGEST_HEAT_MAP = 60  # rows or columns; a larger table is not drawn

ByRule = Mapping[str, Sequence[Run]]  # in the order of the grid


def by_rule_of(results: Results, runs: Sequence[Run]) -> ByRule:
    groups = grouped(runs, lambda run: run.rule)
    return {rule: groups[rule] for rule in results.rules if rule in groups}


def ranking(results: Results, by_rule: ByRule) -> Part:
    def place(item: tuple[str, Sequence[Run]]) -> tuple[bool, float]:
        return not is_complete(item[1]), -results.merit(results.worst(item[1])[1])

    by_rule = dict(sorted(by_rule.items(), key=place))
    sign, clean = results.score.sign, [[run for run in runs if _is_clean(run)] for runs in by_rule.values()]
    averages = ([run for run in runs if run.cell.rule == "average"] for runs in clean)
    baseline = next((results.mean(runs) for runs in averages if runs), Number(None))
    attacks, worst = zip(*map(results.worst, by_rule.values()), strict=True)
    goals, successes = zip(*map(results.highest_success, by_rule.values()), strict=True)
    columns: dict[str, Sequence[Entry]] = {
        "under": attacks,
        f"highest {SUCCESS_AT_STOP.label}": with_best(successes, -1),
        "by": goals,
        "no attack": with_best([results.mean(runs) if runs else Number(None) for runs in clean], sign),
        "worst case less baseline": [_gap(each, baseline) for each in worst],
        "tuned on validation": [worded(runs[0].tuning) for runs in by_rule.values()],
    }
    table = Table.of_columns({"rule": list(by_rule), "worst case": with_best(worst, sign), **_filled(columns)})
    caption = f"The clean baseline, the average with no attack, is {baseline}."
    if baseline.value is None:
        caption = "There is no clean baseline here. It needs a finished cell with rule average and attack none."
    if any(goals):
        caption += " The order goes by this score alone, which a backdoor need not change: read its success too."
    return Part("ranking", f"Ranking by the worst {results.score.label.removesuffix(', %')}", caption, table)


def success_ranking(results: Results, by_rule: ByRule, attacks: set[str]) -> Part:
    attacked = {rule: [run for run in runs if run.attack in attacks] or runs for rule, runs in by_rule.items()}
    highest = {rule: results.highest_success(runs) for rule, runs in attacked.items()}
    order = sorted(
        highest, key=lambda rule: (not is_complete(attacked[rule]), not highest[rule][0], highest[rule][1].value or 0)
    )
    columns: dict[str, Sequence[Entry]] = {
        "rule": order,
        f"worst {results.score.label}": with_best(
            [results.worst(attacked[rule])[1] for rule in order], results.score.sign
        ),
        f"highest {SUCCESS_AT_STOP.label}": with_best([highest[rule][1] for rule in order], -1),
        "by": [highest[rule][0] for rule in order],
        SUCCESS_LATER.label: with_best(
            [results.highest_success(attacked[rule], SUCCESS_LATER)[1] for rule in order], -1
        ),
    }
    caption = f"Each number is the worst over the attacks that have a goal. {SUCCESS_MEANS}"
    return Part("success-ranking", "Ranking by attack success", caption, Table.of_columns(_filled(columns)))


def score_shades(results: Results) -> Shades:
    """Return the one scale of all the report's maps of the score. A run that diverged stretches no open scale."""
    score = results.score
    means = map(results.mean, grouped(results.chosen, lambda run: (run.setting, run.rule, run.attack)).values())
    values = [mean.value for mean in means if score.is_percent or "†" not in mean.marks]
    return Shades(Span.of(values, score.is_percent, score.floor), score.sign, score.label)


def scores_map(results: Results, by_rule: ByRule, shades: Shades) -> Part:
    sign = results.score.sign
    table = _by_attack_and_rule(by_rule, lambda runs: results.with_success(results.mean(runs), runs), sign)
    if len(table.rows) > 1:
        worst = [results.with_success(results.worst(runs)[1], runs) for runs in by_rule.values()]
        table = Table(table.headings, [*table.rows, ["worst case", *with_best(worst, sign)]])
    caption = " ".join(["All settings share these colours.", *_marks_in(table)])
    return _heat("heat-map", "Rules against attacks", caption, table, shades)


def success_maps(results: Results, by_rule: ByRule) -> Iterator[Part]:
    for name, title, score in (
        ("backdoor", "Attack success", SUCCESS_AT_STOP),
        ("backdoor-later", f"Attack {SUCCESS_LATER.label.removesuffix(', %')}", SUCCESS_LATER),
    ):
        if attacks := {run.attack for runs in by_rule.values() for run in runs if run.get(score.name) is not None}:
            table = _by_attack_and_rule(by_rule, partial(results.mean, score=score), -1, attacks)
            caption = SUCCESS_MEANS if score is SUCCESS_AT_STOP else "What is left of it after honest training."
            yield _heat(name, title, caption, table, Shades(PERCENT, LOWER, score.label))


def detection_maps(by_rule: ByRule) -> Iterator[Part]:
    attacks = {run.attack for runs in by_rule.values() for run in runs if run.detection and run.cell.attackers}
    if not attacks:
        return
    sentences = []
    for sign, condition in FLAGGED_IF.items():
        rules = [
            rule for rule, runs in by_rule.items() if any(run.detection and run.detection.by == sign for run in runs)
        ]
        if rules:
            sentences.append(f"Under {', '.join(rules)}, a worker is flagged if {condition}.")
    how = " ".join(sentences)
    for name, whole, meaning in (
        ("precision", "flagged", "flagged workers that attack"),
        ("recall", "attackers", "attackers that are flagged"),
    ):
        table = _by_attack_and_rule(by_rule, partial(_detected, whole), 1, attacks)
        shades = Shades(PERCENT, HIGHER, f"detection {name}, %")
        part = _heat(name, f"Detection {name}", f"The % of {meaning}. {how}", table, shades)
        yield replace(part, folded=True)


def costs(by_rule: ByRule) -> Part:
    def median(runs: Sequence[Run], heading: str) -> Number:
        known = [run.course.costs[heading] for run in runs if run.course.costs]
        return Number(statistics.median(known) if known else None, digits=".2f", absent=runs[0].outcome.status)

    columns = {heading: with_best([median(runs, heading) for runs in by_rule.values()], -1) for heading in COSTS}
    caption = (
        "Medians over rounds and cells. The rule's time includes the suspicion score, and cells may have shared a host."
    )
    if any(run.outcome.summary.get("defence") == VERIFIED for runs in by_rule.values() for run in runs):
        caption += " The verified mean's audits count in the whole round, and its undone rounds are left out."
    return Part("cost", "Cost per round", caption, Table.of_columns({"rule": list(by_rule), **columns}))


def _marks_in(table: Table) -> list[str]:
    marks = "".join(entry.marks for row in table.rows for entry in row if isinstance(entry, Number))
    return [f"{mark} {meaning}." for mark, meaning in MARKS.items() if mark in marks]


def _is_clean(run: Run) -> bool:
    return bool(run.cell.folder) and not run.cell.attackers


def _gap(score: Number, baseline: Number) -> Number:
    if score.value is None or baseline.value is None:
        return Number(None)
    return Number(score.value - baseline.value, digits=f"+{score.digits}")


def _filled(columns: Mapping[str, Sequence[Entry]]) -> dict[str, Sequence[Entry]]:
    return {heading: entries for heading, entries in columns.items() if any(str(entry) for entry in entries)}


def _by_attack_and_rule(
    by_rule: ByRule, measure: Callable[[list[Run]], Number], sign: int, only: set[str] | None = None
) -> Table:
    groups = [grouped(runs, lambda run: run.attack) for runs in by_rule.values()]
    attacks = dict.fromkeys(attack for group in groups for attack in group if only is None or attack in only)
    rows: list[list[Entry]] = [
        [attack, *with_best([measure(group[attack]) if attack in group else Number(None) for group in groups], sign)]
        for attack in attacks
    ]
    return Table(["attack", *by_rule], rows)


def _heat(name: str, title: str, caption: str, table: Table, shades: Shades) -> Part:
    fits = max(len(table.rows), len(table.headings)) <= LARGEST_HEAT_MAP
    return Part(name, title, caption, table, partial(heat_map, table, shades) if fits else None, shades=shades)


def _detected(whole: str, runs: list[Run]) -> Number:
    """Return the share that is right, of the flagged or of the attackers, over all seeds."""
    counts = [run.detection for run in runs if run.detection]
    if not counts:
        return Number(None, absent=runs[0].outcome.status)
    total = sum(getattr(count, whole) for count in counts)
    share = 100 * sum(count.right for count in counts) / total if total else None
    return Number(share, digits=".0f", marks="*" * (not is_complete(runs)), absent="none flagged")
