"""The part of a run's page about the model: its scores, and its curves."""

from collections.abc import Sequence

import numpy as np

from quorumsgd.bench.record import VOTED
from quorumsgd.bench.report.figures import Line, Panels
from quorumsgd.bench.report.page import Part
from quorumsgd.bench.report.run_state import Record, RunState
from quorumsgd.bench.report.scores import DEFAULTS, TRAINING_LOSS, Score, score_named, score_names, tested_name
from quorumsgd.bench.report.table import Entry, Number, Table
from quorumsgd.record.summary import on_validation

MOST_POINTS = 1000  # on a line; a longer one is averaged down
MOST_MOMENTS = 20  # of one kind
# Each panel's title and factor, and the names of its lines by their keys in the metrics.
OF_THE_ROUND = {
    "sites": (1, {"vetoes": "veto the plain model", "gains": "gain from it"}),
    "workers": (1, {"replies": "valid replies", "f": "f", "banned": "banned", "attackers": "attackers drawn"}),
    "time of a step, ms": (1e3, {f"{stage}_seconds": stage for stage in ("compute", "transfer", "rule")}),
}
MOMENTS = {"banned": "a ban", "shard_lost": "a lost shard"}
_OTHER_KEYS = {"step", "seconds", "lr", "drift", "update_seconds", "bytes_sent", "bytes_received"}
_LOSSES = ("loss", "plain_loss", "discriminator_loss")


def training_parts(state: RunState) -> list[Part]:
    scores = _scores_of(state)
    parts = [*_score_table(state, scores), *_curves(state, scores)]
    if state.samples:
        name, picture = state.samples
        parts.append(Part("samples", "Samples", f"From {name}.", image=picture))
    return parts


def _scores_of(state: RunState) -> list[Score]:
    """Before there is a summary, the scores are what only evaluated steps have."""
    if state.summary:
        names = [*score_names(state.summary), *state.summary.get("initial", ())]
    else:
        of_a_step = _OTHER_KEYS.union(_LOSSES, *(lines for _, lines in OF_THE_ROUND.values()))
        of_a_step.update(*(record for record in state.metrics if not _is_evaluated(record)))
        evaluated = filter(_is_evaluated, state.metrics)
        names = [name for name in score_names(max(evaluated, key=len, default={})) if name not in of_a_step]
    return [score_named(name, {}) for name in dict.fromkeys(names) if name != TRAINING_LOSS.name]


def _is_evaluated(record: Record) -> bool:
    return any(score.name in record or on_validation(score.name) in record for score in DEFAULTS)


def _score_table(state: RunState, scores: Sequence[Score]) -> list[Part]:
    if not scores:
        return []
    summary = state.summary
    if summary:
        sources = {"before step 1": summary.get("initial"), f"after step {summary['steps']}": summary}
        sources["a constant prediction"] = summary.get("constant")
    else:
        latest = next(record for record in reversed(state.metrics) if scores[0].name in record)
        sources = {f"after step {latest['step']}": latest}
    columns: dict[str, Sequence[Entry]] = {"score": [score.label for score in scores]}
    for heading, values in sources.items():
        if values:
            columns[heading] = [_number(values.get(score.name), score) for score in scores]
    return [Part("scores", "Scores", table=Table.of_columns(columns))]


def _number(value: float | None, score: Score) -> Number:
    digits = ".4g" if score.digits.endswith("g") else score.digits
    return Number(None if value is None else value * score.factor, digits=digits)


def _curves(state: RunState, scores: Sequence[Score]) -> list[Part]:
    wanted: dict[str, tuple[float, dict[str, str]]] = {TRAINING_LOSS.label: (1, _loss_names(state))}
    for score in scores:
        _, names = wanted.setdefault(_panel_title(score), (score.factor, {}))
        names[score.name] = "test" if tested_name(score.name) == score.name else "validation"
    lines: dict[str, dict[str, Line]] = {}
    for title, (factor, names) in (wanted | OF_THE_ROUND).items():
        for key, name in names.items():
            if line := _line(state.metrics, key, factor):
                lines.setdefault(title, {})[name] = line
    if not lines:
        return [Part("curves", "Curves", "No step has been recorded.")]
    floors = {_panel_title(score): score.floor for score in scores}
    panels = Panels(lines, "step", None, has_markers=False, floors=floors, moments=_moments(state))
    caption = "The curves leave out the steps that were undone." * bool(state.events_of("undone"))
    return [Part("curves", "Curves", (caption + panels.left_out).strip(), None, panels.together, panels.apart)]


def _panel_title(score: Score) -> str:
    """A score shares its panel with the same score on the validation split."""
    title = score_named(tested_name(score.name), {}).label.removeprefix("test ")
    return "held-out loss" if title == "loss" else title


def _loss_names(state: RunState) -> dict[str, str]:
    if state.defence == VOTED:
        return {"loss": "guarded model", "plain_loss": "plain model"}
    if any("discriminator_loss" in record for record in state.metrics[:1]):
        return {"loss": "generator", "discriminator_loss": "discriminator"}
    return {"loss": "median of the workers"}


def _moments(state: RunState) -> dict[str, list[int]]:
    steps = {name: sorted({event["step"] for event in state.events_of(kind)}) for kind, name in MOMENTS.items()}
    if state.sites.get("plain_ended_at"):
        steps["the plain model ends"] = [state.sites["plain_ended_at"]]
    return {name: own[:MOST_MOMENTS] for name, own in steps.items() if own}


def _line(metrics: Sequence[Record], key: str, factor: float) -> Line | None:
    points = np.array([(record["step"], record[key]) for record in metrics if record.get(key) is not None], float)
    if not len(points):
        return None
    steps, values = np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), MOST_POINTS))]).T
    return Line(steps.tolist(), (factor * values).tolist())
