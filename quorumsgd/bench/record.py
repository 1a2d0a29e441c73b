"""A benchmark's folder: `grid.json` lists the cells, and each cell's folder says what came of it."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quorumsgd.errors import check_format, reading
from quorumsgd.record.layout import results_folder
from quorumsgd.record.summary import read_summary
from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
MANIFEST, FAILURE = "grid.json", "failure.txt"
VERIFIED, VOTED = "verified", "voted"  # a summary's `defence`
STATUSES = ("finished", "diverged", "failed", "infeasible", "missing")


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""
    summary: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Cell:
    point: dict[str, str]
    folder: str = ""  # under the benchmark's; cells that are the same run share one
    infeasible: str = ""  # why it cannot run
    rule: str = ""  # these three are as the config was resolved
    attack: str = ""
    attackers: int = 0
    stops: list[int] = field(default_factory=list)  # the steps at which an attack's success counts
    sources: dict[str, int] = field(default_factory=dict)  # files, with their times of change at the check
    signs: dict[str, int] = field(default_factory=dict)  # for each of its `metrics`, 1 if higher is better, or -1

    def outcome(self, out: Path) -> Outcome:
        return Outcome("infeasible", self.infeasible) if self.infeasible else outcome_in(out / self.folder)


@dataclass(frozen=True)
class Manifest:
    name: str
    base: dict[str, Any]
    axes: dict[str, list[str]]
    tuned: list[str]
    cells: list[Cell]

    def write(self, out: Path) -> None:
        write_text(out / MANIFEST, strict_json({"format": FORMAT, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def read(cls, out: Path) -> "Manifest":
        path = out / MANIFEST
        with reading(path, "Delete it and run the grid again; no cell is lost."):
            stored = json.loads(path.read_bytes())
            check_format(path, stored.pop("format"), FORMAT)
            return cls(**stored | {"cells": [Cell(**cell) for cell in stored["cells"]]})


def outcome_in(folder: Path) -> Outcome:
    """A summary that cannot be read counts as missing, so that the cell is resumed from its last checkpoint."""
    try:
        summary = read_summary(results_folder(folder))
        return Outcome(summary["status"], summary=summary)
    except (OSError, ValueError, LookupError, TypeError):
        pass
    try:
        return Outcome("failed", " ".join((folder / FAILURE).read_text(errors="replace").split()))
    except OSError:
        return Outcome("missing")


def tally_of(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return f"{counts.total()} cells: " + ", ".join(f"{counts[each]} {each}" for each in STATUSES if counts[each])


def record_failure(folder: Path, reason: str) -> None:
    write_text(folder / FAILURE, reason + "\n")
