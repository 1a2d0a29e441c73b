"""A grid's figures with a line for each rule: against the step, and against a key that varies."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from quorumsgd.bench.report.figures import MOST_LINES, Line, Panels, span_of
from quorumsgd.bench.report.page import Part, slug
from quorumsgd.bench.report.rankings import ByRule, by_rule_of
from quorumsgd.bench.report.results import Results, Run, grouped, worded
from quorumsgd.bench.report.scales import Span
from quorumsgd.bench.report.scores import SUCCESS_AT_STOP, SUCCESS_RATE, Score
from quorumsgd.bench.report.table import Entry, Number, Table, with_best

BANDS = "The mean over seeds, with a band of one standard deviation."
ONE_SEED = "Each line is from one seed."
Lines = dict[str, dict[str, Line]]  # by panel and rule


def learning_curves(results: Results, settings: Sequence[ByRule]) -> list[list[Part]]:
    """Return each setting's figures. Those of one score share their range."""
    parts: list[list[Part]] = [[] for _ in settings]
    for name, title, score in (
        ("curves", "Learning curves", results.score),
        ("success-curves", "Attack success over time", SUCCESS_RATE),
    ):
        drawn = [_lines_by_attack(results, by_rule, score) for by_rule in settings]
        span = _span(results, drawn, score)
        for own, lines in zip(parts, drawn, strict=True):
            if lines:
                panels = Panels(lines, "step", score.label, order=results.rules, span=span)
                points = max(len(line.xs) for panel in lines.values() for line in panel.values())
                caption = f"{_seeds_text(results)} A diverged run keeps its last score.{panels.left_out}"
                caption += " For more points, lower eval_every." * (points < 3)
                own.append(Part(name, title, caption, None, panels.together, panels.apart, folded=len(lines) > 8))
    return parts


def sweeps(results: Results, key: str) -> Iterator[Part]:
    def worst(runs: Sequence[Run]) -> Number:
        return results.with_success(results.worst(runs)[1], runs)

    subject = "heterogeneity" if key.startswith("split") else key
    yield _sweep(results, key, f"against-{slug(key)}", f"Worst case against {subject}", results.score, worst)
    if any(run.has_goal for run in results.chosen):
        name, title = f"success-against-{slug(key)}", f"Highest attack success against {subject}"
        yield _sweep(results, key, name, title, SUCCESS_AT_STOP, lambda runs: results.highest_success(runs)[1])


def _lines_by_attack(results: Results, by_rule: ByRule, score: Score) -> Lines:
    evaluated = {step for runs in by_rule.values() for run in runs for step in run.course.curves.get(score.name, ())}
    lines: Lines = {attack: {} for attack in results.attacks}
    for rule, runs in by_rule.items():
        for attack, seeds in grouped(runs, lambda run: run.attack).items():
            line = _mean_line([_curve(run, score, evaluated) for run in seeds])
            if line.xs:
                lines[attack][rule] = line
    return {"no attack" if attack == "none" else attack: panel for attack, panel in lines.items() if panel}


def _span(results: Results, figures: Sequence[Lines], score: Score) -> Span:
    panels, drawn = [panel for lines in figures for panel in lines.values()], results.rules[:MOST_LINES]
    return span_of((panel[rule] for panel in panels for rule in drawn if rule in panel), score.is_percent, score.floor)


def _seeds_text(results: Results) -> str:
    return BANDS if len(results.manifest.axes.get("seed", ())) > 1 else ONE_SEED


def _curve(run: Run, score: Score, evaluated: set[int]) -> dict[int, float]:
    values = run.course.curves.get(score.name, {})
    if run.outcome.status == "diverged":
        values = values | {step: run.get(score.name) for step in evaluated if step > run.outcome.summary["steps"]}
    return {step: score.factor * value for step, value in values.items() if value is not None}


def _mean_line(curves: Sequence[dict[int, float]]) -> Line:
    steps = sorted(set().union(*curves))
    known = [[curve[step] for curve in curves if step in curve] for step in steps]
    means = list(map(statistics.fmean, known))
    return Line(steps, means, list(map(_deviation, known, means)))


def _deviation(values: Sequence[float], mean: float) -> float | None:
    """`statistics.stdev` is too slow for each point of each curve."""
    return math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1) if len(values) > 1 else None


def _sweep(
    results: Results, key: str, name: str, title: str, score: Score, measure: Callable[[Sequence[Run]], Number]
) -> Part:
    labels = results.manifest.axes[key]
    lines: Lines = {}
    rows: list[list[Entry]] = []
    for others, runs in grouped(results.chosen, lambda run: worded(p for p in run.setting if p[0] != key)).items():
        by_rule = {
            rule: grouped(own, lambda run: run.cell.point[key]) for rule, own in by_rule_of(results, runs).items()
        }
        columns = [
            with_best([measure(at[label]) if label in at else Number(None) for at in by_rule.values()], score.sign)
            for label in labels
        ]
        for rule, *numbers in zip(by_rule, *columns, strict=True):
            line = Line(labels, [each.value for each in numbers], [each.deviation for each in numbers])
            lines.setdefault(others, {})[rule] = line
            rows.append([", ".join(filter(None, [rule, others])), *numbers])
    label = f"{'worst' if score.sign > 0 else 'highest'} {score.label}"
    panels = Panels(lines, key, label, order=results.rules, span=_span(results, [lines], score))
    caption = f"{_seeds_text(results)} A point is left out where its cells are missing, failed or infeasible"
    has_several_defences = len({run.ran for run in results.chosen} - {None}) > 1
    caption += f"{', or where auto stood for another defence' * has_several_defences}.{panels.left_out}"
    table = Table(["rule", *(worded([(key, label)]) for label in labels)], rows)
    return Part(name, title, caption, table, panels.together, panels.apart)
