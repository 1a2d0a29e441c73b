"""Progress on the screen: a live display on a terminal, and plain lines anywhere else."""

import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from quorumsgd.errors import Diverged
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.quality import shortcomings
from quorumsgd.record.sites import choice_text, worst_site_text
from quorumsgd.record.summary import (
    absences_text,
    bans_text,
    best_text,
    lowered_f_text,
    over_f_text,
    positive_class_text,
    privacy_text,
    read_summary,
)
from quorumsgd.system.clock import clock_text

QUIET_SECONDS = 10  # plain output says something at least this often


def choose_display() -> Callback:
    return LiveDisplay() if sys.stdout.isatty() and not Console().is_dumb_terminal else PlainLines()


def print_results(folder: Path) -> None:
    """Print the closing line, and raise if the model has diverged."""
    summary = read_summary(folder)
    parts = [
        _scores(summary) or "there is no test score",
        positive_class_text(summary),
        *shortcomings(summary),
        absences_text(summary),
        best_text(summary),
        bans_text(summary),
        privacy_text(summary),
    ]
    outcome = "; ".join(filter(None, [*parts, lowered_f_text(summary), over_f_text(summary)]))
    print(f"{summary['status']} after {summary['steps']} steps in {summary['seconds']:.1f} s: {outcome}")
    for line in filter(None, [choice_text(summary), worst_site_text(summary)]):
        print(line)
    print(f"results are in {folder}")
    if summary["status"] == "diverged":
        raise Diverged(
            "the model diverged. Lower the learning rate, or if workers attack, set f and keep rule at its default."
        )


class PlainLines(Callback):
    """No line has a lower step than the one before it, unless a line between them says that the run goes back."""

    def __init__(self) -> None:
        self._banned: Sequence[int] = ()
        self._suspects: Mapping[int, float] = {}
        self._latest: Record | None = None  # since the start, or since the run went back
        self._shown: Record | None = None  # the last line's
        self._reached = 0  # the furthest step that the run has gone back from
        self._printing = threading.Lock()  # evaluations come from a thread of their own

    def banned(self, ranks: Sequence[int]) -> None:
        self._banned = ranks

    def started(self, done: int, steps: int, workers: int) -> None:
        self._steps, self._workers, self._steps_made = steps, workers, 0
        self._began = self._printed = time.monotonic()

    def went_back(self, done: int) -> None:
        last = max((record["step"] for record in (self._latest, self._shown) if record), default=0)
        self._latest, self._shown, self._suspects = None, None, {}
        if done < last:
            self._reached = max(self._reached, last)
            self._print(f"going back from step {last} to step {done}; the steps after it are made again")

    def stepped(self, record: Record, suspects: Mapping[int, float]) -> None:
        self._latest, self._suspects = record, suspects
        self._steps_made += 1
        if time.monotonic() - self._printed > QUIET_SECONDS:
            self._show(record)

    def evaluated(self, record: Record) -> None:
        self._show(record)

    def _show(self, scored: Record) -> None:
        """Training goes on during an evaluation, so a later step may have had its line already."""
        with self._printing:
            self._printed = time.monotonic()
            record = self._shown if self._shown and self._shown["step"] > scored["step"] else scored
            self._shown = record
            parts = [self._position(record), self._status(record, scored), self._suspected()]
            self._print("  ".join(filter(None, parts)))

    def _print(self, line: str) -> None:
        with suppress(OSError):  # a closed pipe must not end the run
            print(line, flush=True)

    def _position(self, record: Record) -> str:
        again = f" (again, up to {self._reached})" if record["step"] <= self._reached else ""
        return f"step {record['step']}/{self._steps}{again}"

    def _status(self, record: Record, scored: Record) -> str:
        pace = (time.monotonic() - self._began) / max(1, self._steps_made)
        left = f"{clock_text(pace * (self._steps - record['step']))} left"
        loss = "" if math.isnan(record["loss"]) else f"loss {record['loss']:.4g}"
        scores = _scores(scored)
        if scores and scored["step"] != record["step"]:
            scores += f" at step {scored['step']}"
        return "  ".join(filter(None, [loss, scores, f"workers {record['replies']}/{self._workers}", left]))

    def _suspected(self) -> str:
        worst = sorted(self._suspects.items(), key=lambda item: -item[1])
        listed = ", ".join(f"{rank} ({score:.2f})" for rank, score in worst[:6]) + (", ..." if len(worst) > 6 else "")
        banned = f"banned: {', '.join(map(str, self._banned))}" if self._banned else ""
        return "  ".join(filter(None, [banned, f"suspects: {listed}" if worst else ""]))


class LiveDisplay(PlainLines):
    def __init__(self) -> None:
        super().__init__()
        self._live: Live | None = None
        self._evaluation: Record = {}

    def started(self, done: int, steps: int, workers: int) -> None:
        super().started(done, steps, workers)
        if self._live is None:  # a run starts again after it has lost a shard, or gone back with other servers
            self._live = Live(get_renderable=self._render, refresh_per_second=5, redirect_stderr=sys.stderr.isatty())
            self._live.start()
            self._live.console.show_cursor(True)  # a server that is killed could not bring it back

    def went_back(self, done: int) -> None:
        super().went_back(done)
        if self._evaluation.get("step", 0) > done:
            self._evaluation = {}

    def _show(self, scored: Record) -> None:
        """The display draws itself."""

    def evaluated(self, record: Record) -> None:
        self._evaluation = record

    def ended(self) -> None:
        if self._live is not None:
            with suppress(OSError):
                self._live.stop()

    def _render(self) -> Group:
        record = self._latest
        if record is None:
            return Group(Text("waiting for replies" if self._reached else "waiting for the first replies"))
        bar = Table.grid(padding=(0, 2))
        furthest = max(record["step"], self._reached)
        bar.add_row(ProgressBar(self._steps, furthest, width=40), Text(self._position(record)))
        suspects = [Text(self._suspected(), "yellow")] if self._suspects or self._banned else []
        return Group(bar, Text(self._status(record, self._evaluation)), *suspects)


def _scores(record: Record) -> str:
    if record.get("frechet") is not None:
        return f"Frechet distance {record['frechet']:.4g}"
    if record.get("perplexity") is not None:
        return f"perplexity {record['perplexity']:.4g}"
    if record.get("accuracy") is None:
        name = next((name for name in ("test_loss", "validation_loss") if record.get(name) is not None), None)
        return "" if name is None else f"{name.replace('_', ' ')} {record[name]:.4g}"
    backdoor = record.get("attack_success_rate")
    return f"accuracy {record['accuracy']:.1%}" + ("" if backdoor is None else f"  backdoor {backdoor:.1%}")
