"""A grid's cells with their outcomes, and the choice of tuned values."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from quorumsgd.attacks.campaign import AFTERMATH
from quorumsgd.bench.grid import CASE
from quorumsgd.bench.labels import label_of
from quorumsgd.bench.record import VERIFIED, VOTED, Cell, Manifest, Outcome
from quorumsgd.bench.report.course import Course, read_course
from quorumsgd.bench.report.defences import name_of_defence
from quorumsgd.bench.report.scores import (
    SUCCESS_AT_STOP,
    SUCCESS_LATER,
    TRAINING_LOSS,
    Score,
    asked_score,
    default_score,
    score_names,
    tested_name,
)
from quorumsgd.bench.report.table import Number, Table
from quorumsgd.config.schema import default_name
from quorumsgd.record.layout import results_folder
from quorumsgd.record.summary import SUCCESS, SUSPECT, on_validation

Key = TypeVar("Key")
Sign = Literal["audits", "weight", "difference", "suspicion"]  # by which a worker is flagged

SHUNNED = 0.5  # a worker whose mean weight is below this part of an even share counts as detected


class Detection(NamedTuple):
    right: int  # attackers that were flagged
    flagged: int
    attackers: int
    by: Sign


@dataclass(frozen=True)
class Run:
    cell: Cell
    outcome: Outcome
    rule: str  # as the grid words them, with any options that vary, but `auto` is the defence that ran
    attack: str
    setting: tuple[tuple[str, str], ...]  # the other keys, except the seed and those that are tuned
    tuning: tuple[tuple[str, str], ...]
    detection: Detection | None
    ran: str | None  # the defence that `auto` stood for in this cell
    course: Course = field(default_factory=Course)

    def get(self, name: str, factor: float = 1) -> float | None:
        value = self.outcome.summary.get(name)
        return None if value is None else value * factor

    @property
    def has_goal(self) -> bool:
        """Whether it is under an attack that reports a success."""
        return bool(self.cell.attackers) and self.get(SUCCESS_AT_STOP.name) is not None


class Results:
    def __init__(self, manifest: Manifest, folder: Path, score: str | None = None) -> None:
        """`score` is the value of `--score`."""
        self.manifest = manifest
        runs = [self._run(cell, folder) for cell in manifest.cells]
        self._score_names = list(dict.fromkeys(name for run in runs for name in score_names(run.outcome.summary)))
        signs = {name: sign for cell in manifest.cells for name, sign in cell.signs.items()}
        self.score = default_score(self._score_names) if score is None else asked_score(score, self._score_names, signs)
        runs, self.rules = _with_defences(runs)  # every table and figure keeps this order
        self.attacks = list(dict.fromkeys(run.attack for run in runs))
        self.runs = [_with_course(run, self.score, folder) if run.outcome.summary else run for run in runs]
        groups = grouped(self.runs, lambda run: (run.rule, run.setting))
        best = {key: self._best_tuning(runs) for key, runs in groups.items()}
        self.chosen = [run for run in self.runs if run.tuning == best[run.rule, run.setting]]

    def mean(self, runs: Sequence[Run], score: Score | None = None) -> Number:
        """Average a score over seeds. A diverged run without one is as bad as can be."""
        score, statuses = score or self.score, [run.outcome.status for run in runs]
        values = [run.get(score.name, score.factor) for run in runs if run.outcome.summary]
        marks = "†" * ("diverged" in statuses) + "*" * (len(values) < len(runs))
        if not values:
            return Number(None, absent=statuses[0])
        if None in values:
            has_no_goal = score.name == SUCCESS and not any(SUCCESS in run.outcome.summary for run in runs)
            return Number(None, absent="diverged" if "diverged" in statuses and not has_no_goal else "none")
        known = [value for value in values if value is not None]
        return Number(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None, score.digits, marks)

    def merit(self, number: Number, score: Score | None = None) -> float:
        return -math.inf if number.value is None else (score or self.score).sign * number.value

    def worst(self, runs: Sequence[Run], score: Score | None = None) -> tuple[str, Number]:
        """Return the attack with the worst mean. It is marked if cells are lacking, since they may be worse yet."""
        means = {attack: self.mean(each, score) for attack, each in grouped(runs, lambda run: run.attack).items()}
        known = {attack: mean for attack, mean in means.items() if mean.value is not None or mean.absent == "diverged"}
        if not known:
            return "", next(iter(means.values()))
        attack, mean = min(known.items(), key=lambda item: self.merit(item[1], score))
        marks = mean.marks.replace("*", "") + "*" * (not is_complete(runs))
        return attack, replace(mean, marks=marks)

    def highest_success(self, runs: Sequence[Run], score: Score = SUCCESS_AT_STOP) -> tuple[str, Number]:
        """Return the attack that succeeds most, of those that report a success."""
        attacked = grouped((run for run in runs if run.cell.attackers), lambda run: run.attack)
        means = {
            attack: self.mean([run for run in each if run.get(score.name) is not None] or each, score)
            for attack, each in attacked.items()
        }
        known = {attack: mean for attack, mean in means.items() if mean.value is not None}
        if not known:
            return "", Number(None)
        attack, mean = max(known.items(), key=lambda item: item[1].value or 0)
        return attack, replace(mean, marks=mean.marks.replace("*", "") + "*" * (not is_complete(runs)))

    def with_success(self, number: Number, runs: Sequence[Run]) -> Number:
        """A backdoor leaves the accuracy alone, so that is never shown without the highest success in these runs."""
        return replace(number, success=self.highest_success(runs)[1].rounded)

    def as_table(self) -> Table:
        """Every cell, for `results.csv`."""
        extras = ["frechet", SUCCESS, "validation_accuracy", "validation_loss", "validation_frechet"]
        extras += [SUCCESS_AT_STOP.name, SUCCESS_LATER.name] * any(run.cell.stops for run in self.runs)
        extras += ["epsilon", "steps_over_f", "chosen"]
        names = ["test_loss", *(name for name in extras if any(name in run.outcome.summary for run in self.runs))]
        if any(run.outcome.summary.get("defence") in (VERIFIED, VOTED) for run in self.runs):
            names += ["defence", "audits", "undone_steps"]
        names += [name for name in self._score_names if name not in ("accuracy", TRAINING_LOSS.name, *names)]
        names += ["seconds", "model_sha256"]
        chosen, tuned = set(map(id, self.chosen)), bool(self.manifest.tuned)
        has_auto = any(run.ran for run in self.runs)
        rows = [
            [
                *run.cell.point.values(),
                run.get("accuracy"),
                run.outcome.status,
                *[run.ran or run.cell.rule] * has_auto,
                *[str(id(run) in chosen).lower()] * tuned,
                *map(run.outcome.summary.get, names),
                run.cell.folder,
                run.outcome.detail,
            ]
            for run in self.runs
        ]
        names = ["chosen"] * tuned + ["chosen_model" if name == "chosen" else name for name in names]
        names = ["rule_that_ran"] * has_auto + names
        return Table([*self.manifest.axes, "accuracy", "status", *names, "folder", "detail"], rows)

    def _run(self, cell: Cell, folder: Path) -> Run:
        tuning = {key: cell.point[key] for key in self.manifest.tuned}
        rest = {key: label for key, label in cell.point.items() if key not in tuning and key != "seed"}

        def take(stem: str) -> str:
            default = label_of(self.manifest.base.get(stem, default_name(stem)))
            if CASE in rest:  # a case may have set it
                default = getattr(cell, stem) or default
            options = [f"{key.partition('.')[2]}={rest.pop(key)}" for key in list(rest) if key.startswith(f"{stem}.")]
            return rest.pop(stem, default) + (f"({', '.join(options)})" if options else "")

        rule, attack = take("rule"), take("attack")
        outcome = cell.outcome(folder)
        workers = outcome.summary.pop("workers", None)
        detection = None if workers is None else _detection(workers, cell.attackers, outcome.summary["defence"])
        ran = name_of_defence(rule, cell.rule, outcome.summary.get("defence"))
        return Run(cell, outcome, rule, attack, tuple(rest.items()), tuple(tuning.items()), detection, ran)

    def _best_tuning(self, runs: Sequence[Run]) -> tuple[tuple[str, str], ...]:
        """Choose by the worst case over attacks on the validation split. The test scores play no part."""
        options = grouped(runs, lambda run: run.tuning)
        validated = self._score_for_tuning()

        def place(tuning: tuple[tuple[str, str], ...]) -> tuple[bool, float]:
            return is_complete(options[tuning]), self.merit(self.worst(options[tuning], validated)[1], validated)

        return max(options, key=place)

    def _score_for_tuning(self) -> Score:
        """Some scores, such as an attack's success, are not taken on the validation split."""
        is_validated = on_validation(tested_name(self.score.name)) in self._score_names
        score = self.score if is_validated else default_score(self._score_names)
        return replace(score, name=on_validation(tested_name(score.name)))


def _with_defences(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Rename `auto` setting by setting, so that its cells stay one column. Also return all names, in order."""
    names: dict[str, dict[tuple[tuple[str, str], ...], str]] = {}  # by the grid's word, and by setting
    words = {run.rule for run in runs}
    for (word, setting), own in grouped(runs, lambda run: (run.rule, run.setting)).items():
        name = " or ".join(dict.fromkeys(run.ran for run in own if run.ran)) or word
        is_taken = name != word and name in words  # by a label of the user's
        names.setdefault(word, {})[setting] = f"{name} (auto)" if is_taken else name
    in_order = dict.fromkeys(name for by_setting in names.values() for name in by_setting.values())
    return [replace(run, rule=names[run.rule][run.setting]) for run in runs], list(in_order)


def _detection(workers: Sequence[dict[str, Any]], attackers: int, defence: str | None) -> Detection:
    by: Sign = "suspicion"
    if defence == VERIFIED:
        by = "audits"
    elif any(each["weight"] is not None for each in workers):
        by = "weight"
    elif any(each["difference"] is not None for each in workers):
        by = "difference"

    def is_flagged(worker: dict[str, Any]) -> bool:
        if worker["banned"] is not None:
            return True
        if by == "audits":
            return bool(worker["rejected"] > worker["replies"])
        if by == "weight":
            return worker["weight"] is not None and worker["weight"] < SHUNNED
        return bool((worker[by] or 0) > SUSPECT)

    flagged = [each["rank"] for each in workers if is_flagged(each)]
    return Detection(sum(rank < attackers for rank in flagged), len(flagged), attackers, by)


def _with_course(run: Run, score: Score, out: Path) -> Run:
    """An attack's success counts when it stops, or else at the end. Of several, the highest counts."""
    summary, stops = run.outcome.summary, run.cell.stops
    later = max(stops) + AFTERMATH if stops else -1
    course = read_course(results_folder(out / run.cell.folder), [score.name, SUCCESS], [*stops, later])
    rates, successes = course.curves.get(SUCCESS, {}), {}
    if SUCCESS in summary:
        at_stops = [rates.get(step, summary[SUCCESS]) for step in stops] or [summary[SUCCESS]]
        successes[SUCCESS_AT_STOP.name] = max(at_stops, key=lambda rate: rate or 0)
    if later in rates:
        successes[SUCCESS_LATER.name] = rates[later]
    return replace(run, outcome=replace(run.outcome, summary=summary | successes), course=course)


def is_complete(runs: Iterable[Run]) -> bool:
    return all(run.outcome.summary for run in runs)


def grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups: dict[Key, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def worded(pairs: Iterable[tuple[str, str]]) -> str:
    return ", ".join(label if key == CASE else f"{key} {label}" for key, label in pairs)
