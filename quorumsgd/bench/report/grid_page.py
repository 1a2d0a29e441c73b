"""The report on a grid: a section for each setting, and one for each key that sets them apart."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from quorumsgd.bench.record import tally_of
from quorumsgd.bench.report import rankings
from quorumsgd.bench.report.curves import learning_curves, sweeps
from quorumsgd.bench.report.page import Page, Part, slug
from quorumsgd.bench.report.results import Results, Run, grouped, worded
from quorumsgd.bench.report.scales import Shades
from quorumsgd.bench.report.table import Table
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.record.summary import lowered_f_text, over_f_text

MOST_SECTIONS, MOST_WITH_FIGURES = 200, 12  # settings


def grid_page(results: Results) -> Page:
    sections: dict[str, list[Part]] = {}
    settings = grouped(results.chosen, lambda run: run.setting)
    shown = {setting: rankings.by_rule_of(results, runs) for setting, runs in islice(settings.items(), MOST_SECTIONS)}
    shades, curves = rankings.score_shades(results), learning_curves(results, list(shown.values())[:MOST_WITH_FIGURES])
    for number, (setting, by_rule) in enumerate(shown.items(), 1):
        prefix = f"{number}-{slug(worded(setting))}-" if setting else ""
        own = _setting(results, by_rule, shades, curves[number - 1] if number <= len(curves) else [])
        parts = [replace(part, name=prefix + part.name) for part in own]
        if number > MOST_WITH_FIGURES:
            parts = [replace(part, figure=None) for part in parts]
        sections[worded(setting) or "Results"] = parts
    if keys := [key for key, _ in next(iter(settings)) if len(results.manifest.axes[key]) > 1]:
        sections["Across settings"] = [part for key in keys for part in sweeps(results, key)]
    sections |= _remarks(results.runs)
    tally = tally_of(run.outcome for run in results.runs)
    missing = sum(run.outcome.status == "missing" for run in results.runs)
    seeds = len(results.manifest.axes.get("seed", "1"))
    over = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "from one seed"
    warning = f"This grid is unfinished: {missing} cell{' is' if missing == 1 else 's are'} missing." if missing else ""
    better = "Higher" if results.score.sign > 0 else "Lower"
    facts = [f"{tally}. The score is {results.score.label}, {over}. {better} is better, and the best is in bold."]
    if defences := dict.fromkeys(run.ran for run in results.runs if run.ran):
        facts.append(f"The rule auto is shown as the defence that ran: {', '.join(defences)}.")
    for most, what in ((MOST_WITH_FIGURES, "figures"), (MOST_SECTIONS, "tables")):
        if len(settings) > most:
            facts.append(f"Only the first {most} of {len(settings)} settings have {what} of their own.")
    return Page(results.manifest.name, facts, sections, warning, dump_yaml(results.manifest.base))


def _setting(results: Results, by_rule: rankings.ByRule, shades: Shades, curves: Sequence[Part]) -> Iterator[Part]:
    runs = [run for own in by_rule.values() for run in own]
    yield rankings.ranking(results, by_rule)
    with_goals = {run.attack for run in runs if run.has_goal}
    if with_goals:
        yield rankings.success_ranking(results, by_rule, with_goals)
    yield rankings.scores_map(results, by_rule, shades)
    if any(run.outcome.summary for run in runs):
        yield from curves
        yield from rankings.success_maps(results, by_rule)
        yield from rankings.detection_maps(by_rule)
        yield rankings.costs(by_rule)


def _remarks(runs: Sequence[Run]) -> dict[str, list[Part]]:
    """List the cells that a reader must know about."""
    lacking = [[_place(run), run.outcome.status, run.outcome.detail] for run in runs if not run.outcome.summary]
    sections = _listing("lacking", "Cells without a result", Table(["cell", "status", "why"], lacking))
    for name, title, text_of in (
        ("lowered-f", "Cells that ran with a lower f", lowered_f_text),
        ("over-f", "Cells with rounds that drew too many attackers", over_f_text),
    ):
        rows = [[_place(run), text_of(run.outcome.summary)] for run in runs if text_of(run.outcome.summary)]
        sections |= _listing(name, title, Table(["cell", "what"], rows))
    return sections


def _listing(name: str, title: str, table: Table) -> dict[str, list[Part]]:
    count = len(table.rows)
    return {title: [Part(name, f"{count} cell{'s' * (count > 1)}", table=table, folded=count > 20)]} if count else {}


def _place(run: Run) -> str:
    point = run.cell.point
    return worded((point | {"rule": run.ran} if run.ran and "rule" in point else point).items())
