"""The report on one run, which may still be going."""

import math
from functools import partial
from pathlib import Path

from quorumsgd.bench.labels import label_of
from quorumsgd.bench.record import VERIFIED, VOTED
from quorumsgd.bench.report.defences import NO_DEFENCE
from quorumsgd.bench.report.figures import COLUMN
from quorumsgd.bench.report.maps import worker_map
from quorumsgd.bench.report.page import Page, Part
from quorumsgd.bench.report.run_defence import defence_parts
from quorumsgd.bench.report.run_state import GOING_BACK, Record, RunState
from quorumsgd.bench.report.run_training import MOST_POINTS, training_parts
from quorumsgd.bench.report.table import Entry, Number, Table
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.record.summary import bans_text, lowered_f_text, over_f_text, privacy_text

DEFENCES = {
    VERIFIED: "The defence is the verified mean, which audits the workers and does not compare them.",
    VOTED: "The defence is the vote: the sites choose between a plain and a guarded model.",
    NO_DEFENCE: "There is no defence: the server takes the plain mean, and f is 0.",
}
SHOWN_ELSEWHERE = ("voted", "banned", *GOING_BACK)  # kinds of events


def run_page(folder: Path) -> Page:
    state = RunState.read(folder)
    summary, facts = state.summary, [_defence_text(state)]
    if summary:
        ending = f"It {summary['status']} after {summary['steps']} steps in {summary['seconds']:.1f} s"
        facts.insert(0, "; ".join(filter(None, [ending, bans_text(summary), privacy_text(summary)])) + ".")
        lowered, over = lowered_f_text(summary), over_f_text(summary)
        warnings = [lowered and f"{lowered}, so the rule withstood fewer attackers then.", over and f"{over}."]
    else:
        warnings = [_unfinished_text(state), _going_back_text(state)]
    sections = {
        "Training": training_parts(state),
        "Defence": defence_parts(state),
        "Workers": [*_standing(state), *_totals(state), _faults(state)],
    }
    filled = {title: parts for title, parts in sections.items() if parts}
    config = dump_yaml(state.config) if state.config else ""
    return Page(folder.absolute().name, list(filter(None, facts)), filled, " ".join(filter(None, warnings)), config)


def _defence_text(state: RunState) -> str:
    if state.defence in DEFENCES or "rule" not in state.config:
        return DEFENCES.get(state.defence, "")
    audits = ", and audits" * state.has_audits
    return f"The rule is {label_of(state.config['rule'])}, with f = {state.config.get('f', 0)}{audits}."


def _unfinished_text(state: RunState) -> str:
    place = f"step {state.step}" + (f" of {state.config['steps']}" if "steps" in state.config else "")
    if state.is_running:
        return f"This run is unfinished: it is still going, at {place}. Make the report again to see more."
    if state.is_running is None:
        return f"This run is unfinished: it is at {place}."
    return f"This run is unfinished: it is at {place}, and no job is running in this folder."


def _going_back_text(state: RunState) -> str:
    if state.undoing_after is not None:
        return f"A ban undoes the steps after step {state.undoing_after}, so this page leaves them out."
    ahead = [event for event in state.events_of(*GOING_BACK) if event["step"] > state.step]
    if not ahead:
        return ""
    cause = "a shard was lost" if ahead[-1]["kind"] == "shard_lost" else "a worker was banned"
    return f"At step {ahead[-1]['step']} {cause}, so the run makes earlier steps again."


def _standing(state: RunState) -> list[Part]:
    if state.defence == VERIFIED or not state.windows:
        return []
    windows = state.windows[:: -math.ceil(len(state.windows) / MOST_POINTS)][::-1]
    name, title, caption = "suspicion", "Suspicion over time", "Where it is hatched, there was no reply to judge."
    if "difference" in windows[-1]:
        name, title = "difference", "Difference from the others over time"
        caption += " Unusual data makes a worker's updates differ, so this is no sign of an attack."
    # A resumed run may have begun without the difference.
    scores = [window[name if name in window else "suspicion"] for window in windows]
    figure = partial(worker_map, name, [window["step"] for window in windows], scores, state.attackers)
    return [Part(name, title, caption, None, figure, lambda: [figure(COLUMN)])]


def _totals(state: RunState) -> list[Part]:
    summary = state.summary
    counts = {name: name for name in ("replies", "rejected", "late")}  # by heading
    if summary.get("audits"):
        counts["banned at step"] = "banned"
    workers = summary.get("workers", ())
    known = (name for name in ("suspicion", "difference", "weight") if any(each[name] is not None for each in workers))
    scores = [] if state.defence == VERIFIED else list(known)
    headings = ["worker", "role"] if state.attackers else ["worker"]
    rows: list[list[Entry]] = []
    for worker in workers:
        who = [worker["rank"], state.role(worker["rank"])] if state.attackers else [worker["rank"]]
        numbers = [Number(worker[name], digits=".2f") for name in scores]
        rows.append([*who, *map(worker.get, counts.values()), *numbers])
    caption = "The counts leave out the steps that were undone." if summary.get("undone_steps") else ""
    return [Part("workers", "Totals", caption, Table([*headings, *counts, *scores], rows))] if rows else []


def _faults(state: RunState) -> Part:
    """One row for each worker and kind of event. Joining counts only after a fault, or after the start."""
    events: dict[tuple[int | None, str], list[Record]] = {}
    for event in state.events:
        if event["kind"] in SHOWN_ELSEWHERE:
            continue
        if event["kind"] != "joined" or event["step"] > 1 or (event["worker"], "lost") in events:
            events.setdefault((event["worker"], event["kind"]), []).append(event)
    title = "Other faults" if state.events_of("banned", *GOING_BACK) else "Faults"
    if not events:
        return Part("faults", title, "There were none." if state.summary else "There have been none so far.")
    rows = [
        ["" if worker is None else worker, kind, len(alike), alike[0]["step"], alike[-1]["step"], alike[0]["detail"]]
        for (worker, kind), alike in events.items()
    ]
    headings = ["worker", "event", "times", "first step", "last step", "first detail"]
    return Part("faults", title, table=Table(headings, rows))
