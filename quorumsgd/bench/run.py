"""`quorumsgd bench`: check the whole grid, and run the cells that are missing."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.bench.checking import check_cells, described, run_order
from quorumsgd.bench.grid import Grid
from quorumsgd.bench.local import run_locally
from quorumsgd.bench.record import FAILURE, MANIFEST, Cell, Manifest, outcome_in, tally_of
from quorumsgd.bench.slurm import await_earlier_array, check_slurm, run_on_slurm
from quorumsgd.bench.sources import note_sources
from quorumsgd.errors import InputError, Interrupted, printable
from quorumsgd.launch.signals import stop_on_signals
from quorumsgd.record.folder import RUN_FILES
from quorumsgd.record.lock import locked
from quorumsgd.record.summary import lowered_f_text, over_f_text, success_text
from quorumsgd.system.clock import clock_text
from quorumsgd.system.files import writing

log = logging.getLogger("quorumsgd")


@dataclass(frozen=True)
class Bench:
    grid: Grid
    out: Path
    jobs: int | None = None
    retry_failed: bool = False
    sbatch: Sequence[str] | None = None  # None runs the cells here

    def describe(self) -> None:
        cells = self._checked()
        for cell in cells:
            outcome = cell.outcome(self.out)
            _say(f"{outcome.status:10} {described(cell.point)}" + (f": {outcome.detail}" if outcome.detail else ""))
        _say(f"{self.tally(cells)}; {len(self._to_run(cells))} would run.")

    def run(self) -> Manifest:
        grid, cells = self.grid, self._checked()
        axes = {key: list(values) for key, values in grid.axes.items()}
        manifest = Manifest(grid.name, dict(grid.base), axes, list(grid.tuned), cells)
        with locked(self.out, wait=2), stop_on_signals() as stop:
            try:
                await_earlier_array(self.out, stop)
                manifest.write(self.out)
                wanted = self._to_run(cells)
                count = CellCount(cells, self.out, wanted)  # while the cells to retry still count as failed
                _say(f"{self.tally(cells)}; {len(wanted)} to run.")
                for folder, cell in wanted.items():
                    with writing(folder):
                        folder.mkdir(parents=True, exist_ok=True)
                        (folder / FAILURE).unlink(missing_ok=True)
                        note_sources(folder, cell.sources)
                if configs := {folder: grid.config(cell.point) for folder, cell in wanted.items()}:
                    ended = (
                        run_locally(configs, self.jobs, stop)
                        if self.sbatch is None
                        else run_on_slurm(configs, self.out, self.jobs, self.sbatch, stop)
                    )
                    with closing(ended):
                        _follow(ended, wanted, count)
            except Interrupted:
                raise Interrupted(f"interrupted, with {self.tally(cells)}. Run the same command to go on.") from None
        return manifest

    def tally(self, cells: Sequence[Cell]) -> str:
        return tally_of(cell.outcome(self.out) for cell in cells)

    def _checked(self) -> list[Cell]:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs cannot be {self.jobs}. Give 1 or more.")
        if (self.out / MANIFEST).exists():
            Manifest.read(self.out)
        elif not (self.out / "cells").is_dir():
            for name in (*RUN_FILES, "results.csv", "report.html"):
                if (self.out / name).exists():
                    raise InputError(f"{self.out} holds {name}, and is no benchmark's folder. Choose another --out.")
        if self.sbatch is not None:
            check_slurm(self.out, self.sbatch)
        return check_cells(self.grid, self.out)

    def _to_run(self, cells: Sequence[Cell]) -> dict[Path, Cell]:
        wanted = ("missing", "failed") if self.retry_failed else ("missing",)
        place = run_order(self.grid)
        ordered = sorted(cells, key=lambda cell: place(cell.point))
        return {self.out / cell.folder: cell for cell in ordered if cell.outcome(self.out).status in wanted}


class CellCount:
    """Counts the ended cells of the whole grid, so that a second command goes on from where the first one stopped."""

    def __init__(self, cells: Sequence[Cell], out: Path, wanted: Collection[Path]) -> None:
        self._total, self._runs, self._runs_ended = len(cells), len(wanted), 0
        # Cells that are the same run share a folder.
        self._missing = Counter(out / cell.folder for cell in cells if cell.outcome(out).status == "missing")
        self._retries, self._retried = set(wanted) - self._missing.keys(), 0
        self._started = time.monotonic()

    def after(self, folder: Path, status: str) -> str:
        """Note that a run has ended, and word the position. One that was stopped from outside is still missing."""
        self._runs_ended += 1
        if status != "missing":
            del self._missing[folder]
        parts = [f"{self._total - self._missing.total()}/{self._total}"]
        if folder in self._retries:
            self._retried += 1
            parts.append(f"retry {self._retried} of {len(self._retries)}")
        left = (time.monotonic() - self._started) / self._runs_ended * (self._runs - self._runs_ended)
        return f"[{', '.join(parts)}, {clock_text(left)} left]"


def _follow(ended: Iterator[Path], cells: dict[Path, Cell], count: CellCount) -> None:
    for folder in ended:
        outcome = outcome_in(folder)
        accuracy = outcome.summary.get("accuracy")
        result = outcome.detail or ("" if accuracy is None else f"accuracy {accuracy:.1%}")
        position = count.after(folder, outcome.status)
        remarks = (text(outcome.summary) for text in (success_text, lowered_f_text, over_f_text))
        worded = ", ".join(filter(None, [outcome.status, result, *remarks]))
        _say(f"{position} {described(cells[folder].point)}: {worded}")


def _say(line: str) -> None:
    with suppress(OSError):  # a closed pipe must not end the grid
        print(printable(line, 1000), flush=True)
