"""The report on one run, which may still be going."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.bench.record import outcome_in
from quorumsgd.bench.report.figures import COLUMN, Line, Panels, worker_map
from quorumsgd.bench.report.page import Page, Part
from quorumsgd.bench.report.results import SCORES
from quorumsgd.bench.report.table import Entry, Number, Table
from quorumsgd.config.load import read_mapping
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.record.json_lines import EVENTS, SUSPICION, read_lines
from quorumsgd.record.sites import choice_text, read_sites
from quorumsgd.record.summary import bans_text, lowered_f_text, over_f_text, privacy_text, success_text

MOST_POINTS = 1000  # on a line; a longer one is averaged down
MOST_SITE_SCORES = 8
CURVES = {
    "training loss": ("loss", "plain_loss", "discriminator_loss"),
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
        lowered, over = lowered_f_text(summary), over_f_text(summary)
        warnings = [lowered and f"{lowered}, so the rule withstood fewer attackers then.", over and f"{over}."]
        warning = " ".join(filter(None, warnings))
    is_verified = config.get("rule") == "auto" and isinstance(config.get("audit"), dict)
    workers = [*_totals(summary, attackers, is_verified, is_local=not config.get("cluster")), _faults(folder)]
    if is_verified:
        facts.append("The defence is the verified mean, which bans liars and does not compare the workers.")
    else:
        workers.insert(0, _standing(folder, attackers))
    scored = read_sites(folder)
    if scored.get("chosen"):
        facts.append(f"By the sites' vote {choice_text(scored)}.")
    sections = {"Training": _training(folder, metrics), "Workers": [*_site_scores(scored), *workers]}
    return Page(folder.absolute().name, facts, sections, warning, dump_yaml(config) if config else "")


def _training(folder: Path, metrics: Sequence[dict[str, Any]]) -> list[Part]:
    lines: dict[str, dict[str, Line]] = {}
    for title, names in CURVES.items():
        for name in names:
            if line := _line(metrics, name):
                lines.setdefault(title, {})[name] = line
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


def _site_scores(scored: dict[str, Any]) -> list[Part]:
    """Under a vote it has both models' scores."""
    sites, has_vote = scored.get("sites", []), "chosen" in scored
    models = {"guarded_scores": "guarded: ", "plain_scores": "plain: "} if has_vote else {"scores": ""}
    named = Counter(name for site in sites for name in site["scores"] or ())
    columns = [(model, name) for name, _ in named.most_common(MOST_SITE_SCORES) for model in models]
    rows: list[list[Entry]] = []
    for rank, site in enumerate(sites):
        numbers = [Number((site.get(model) or {}).get(name), digits=".4g") for model, name in columns]
        ballot = [site.get("ballot") or ""] if has_vote else []
        rows.append([rank, site.get("scored_at"), *numbers, *ballot])
    headings = ["site", "step", *(models[model] + name for model, name in columns), *["ballot"] * has_vote]
    caption = "Each site reports these for its own held-out data, and nobody can check them."
    return [Part("sites", "Each site's scores", caption, Table(headings, rows))] if columns else []


def _standing(folder: Path, attackers: int) -> Part:
    windows = read_lines(folder / SUSPICION)
    if not windows:
        return Part("suspicion", "The workers over time", f"This run has no {SUSPICION} to draw it from.")
    windows = windows[:: -math.ceil(len(windows) / MOST_POINTS)][::-1]
    name, title, caption = "suspicion", "Suspicion over time", "Grey is no reply to judge."
    if "difference" in windows[-1]:
        name, title = "difference", "Difference from the others over time"
        caption += " Unusual data makes a worker's updates differ, so this is no sign of an attack."
    scores = [window.get(name, window["suspicion"]) for window in windows]  # a resumed run may have begun without it
    figure = partial(worker_map, name, [window["step"] for window in windows], scores, attackers)
    return Part(name, title, caption, None, figure, lambda: [figure(COLUMN)])


def _totals(summary: dict[str, Any], attackers: int, is_verified: bool, is_local: bool) -> list[Part]:
    """Only a simulation knows the roles, and it cannot vouch for a worker on another host."""
    counts = {name: name for name in ("replies", "rejected", "late")}  # by heading
    if summary.get("audits"):
        counts["banned at step"] = "banned"
    workers = summary.get("workers", ())
    scores = [] if is_verified else ["suspicion", "weight"]
    if scores and any(worker["difference"] is not None for worker in workers):
        scores.insert(1, "difference")
    headings = ["worker", "role"] if attackers else ["worker"]
    rows: list[list[Entry]] = []
    for worker in workers:
        who = [worker["rank"]]
        if worker["rank"] < attackers:
            who.append("attacker")
        elif attackers:
            who.append("honest" if is_local else "unknown")
        numbers = [Number(worker[name], digits=".2f") for name in scores]
        rows.append([*who, *map(worker.get, counts.values()), *numbers])
    caption = "The counts leave out the steps that were undone." if summary.get("undone_steps") else ""
    return [Part("workers", "Totals", caption, Table([*headings, *counts, *scores], rows))] if rows else []


def _faults(folder: Path) -> Part:
    """One row for each worker and kind of event. Joining counts only after a fault, or after the start."""
    events: dict[tuple[int | None, str], list[dict[str, Any]]] = {}
    for event in read_lines(folder / EVENTS):
        if event["kind"] == "voted":
            continue
        if event["kind"] != "joined" or event["step"] > 1 or (event["worker"], "lost") in events:
            events.setdefault((event["worker"], event["kind"]), []).append(event)
    if not events:
        return Part("faults", "Faults", "There were none.")
    rows = [
        ["" if worker is None else worker, kind, len(alike), alike[0]["step"], alike[-1]["step"], alike[0]["detail"]]
        for (worker, kind), alike in events.items()
    ]
    headings = ["worker", "event", "times", "first step", "last step", "first detail"]
    return Part("faults", "Faults", table=Table(headings, rows))
