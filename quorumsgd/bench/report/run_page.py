"""The report on one run, which may still be going."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.bench.record import outcome_in
from quorumsgd.bench.report.figures import COLUMN, Line, Panels, suspicion_map
from quorumsgd.bench.report.page import Page, Part
from quorumsgd.bench.report.results import SCORES
from quorumsgd.bench.report.table import Entry, Number, Table
from quorumsgd.config.load import read_mapping
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.record.json_lines import read_lines
from quorumsgd.record.summary import bans_text, lowered_f_text, over_f_text, privacy_text, success_text

MOST_POINTS = 1000  # on a line; a longer one is averaged down
CURVES = {
    "training loss": ("loss", "discriminator_loss"),
    "held-out loss": ("test_loss", "validation_loss"),
    "accuracy": ("accuracy", "validation_accuracy", "attack_success_rate"),
    "Frechet distance": ("frechet", "validation_frechet"),
    "valid replies": ("replies", "f", "banned", "attackers"),
    "seconds a step": ("compute_seconds", "transfer_seconds", "rule_seconds"),
}


def run_page(folder: Path) -> Page:
    metrics, outcome = read_lines(folder / "metrics.jsonl"), outcome_in(folder)
    config = read_mapping(folder / "config.yaml") if (folder / "config.yaml").exists() else {}
    summary, attackers = outcome.summary, config.get("attackers") or 0
    facts, warning = [], f"This run is unfinished: it is at step {metrics[-1]['step'] if metrics else 0}."
    if summary:
        scores = [
            f"{s.label}: {summary[s.name] * s.factor:{s.digits}}" for s in SCORES if summary.get(s.name) is not None
        ]
        facts = [
            f"It {outcome.status} after {summary['steps']} steps in {summary['seconds']:.1f} s.",
            "; ".join(filter(None, [*scores, success_text(summary), bans_text(summary), privacy_text(summary)])),
        ]
        warning = lowered_f_text(summary) and f"{lowered_f_text(summary)}, so the rule withstood fewer attackers then."
        warning = " ".join(filter(None, [warning, over_f_text(summary) and f"{over_f_text(summary)}."]))
    sections = {"Training": _training(folder, metrics), "Workers": _workers(folder, summary, attackers)}
    return Page(folder.absolute().name, facts, sections, warning, dump_yaml(config) if config else "")


def _training(folder: Path, metrics: Sequence[dict[str, Any]]) -> list[Part]:
    lines = {
        title: drawn
        for title, names in CURVES.items()
        if (drawn := {name: line for name in names if (line := _line(metrics, name))})
    }
    panels = Panels(lines, "step", None, has_markers=False)
    parts = [Part("curves", "Curves", figure=panels.together, pages=panels.apart)] if lines else []
    if grids := sorted(folder.glob("samples/step-*.png")):
        parts.append(Part("samples", "Samples", f"From {grids[-1].name}.", image=grids[-1]))
    return parts


def _line(metrics: Sequence[dict[str, Any]], name: str) -> Line | None:
    points = np.array([(record["step"], record[name]) for record in metrics if record.get(name) is not None], float)
    if not len(points):
        return None
    steps, values = np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), MOST_POINTS))]).T
    return Line(steps.tolist(), values.tolist())


def _workers(folder: Path, summary: dict[str, Any], attackers: int) -> list[Part]:
    windows = read_lines(folder / "suspicion.jsonl")
    windows = windows[:: -max(1, math.ceil(len(windows) / MOST_POINTS))][::-1]
    figure = partial(suspicion_map, [w["step"] for w in windows], [w["suspicion"] for w in windows], attackers)
    caption = "Grey is no reply to judge." if windows else "This run has no suspicion.jsonl to draw it from."
    parts = [
        Part(
            "suspicion",
            "Suspicion over time",
            caption,
            figure=figure if windows else None,
            pages=lambda: [figure(COLUMN)],
        )
    ]
    counts = ("replies", "rejected", "late")
    if rows := [
        [
            w["rank"],
            "attacker" if w["rank"] < attackers else "honest",
            *map(w.get, counts),
            Number(w["suspicion"], digits=".2f"),
            Number(w["weight"], digits=".2f"),
        ]
        for w in summary.get("workers", ())
    ]:
        parts.append(Part("workers", "Totals", table=Table(["worker", "role", *counts, "suspicion", "weight"], rows)))
    faults = _faults(read_lines(folder / "events.jsonl"))
    return [
        *parts,
        Part("faults", "Faults", "" if faults.rows else "There were none.", faults if faults.rows else None),
    ]


def _faults(events: Sequence[dict[str, Any]]) -> Table:
    """One row for each worker and kind of event. Joining counts only after a fault, or after the start."""
    spells: dict[tuple[int | None, str], list[dict[str, Any]]] = {}
    for event in events:
        if event["kind"] != "joined" or event["step"] > 1 or (event["worker"], "lost") in spells:
            spells.setdefault((event["worker"], event["kind"]), []).append(event)
    rows: list[list[Entry]] = [
        ["" if worker is None else worker, kind, len(spell), spell[0]["step"], spell[-1]["step"], spell[0]["detail"]]
        for (worker, kind), spell in spells.items()
    ]
    return Table(["worker", "event", "times", "first step", "last step", "first detail"], rows)
