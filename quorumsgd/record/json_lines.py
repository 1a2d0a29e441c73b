"""`metrics.jsonl`, `events.jsonl` and `suspicion.jsonl`."""

import json
import logging
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.system.files import strict_json, writing

log = logging.getLogger("quorumsgd")

METRICS, EVENTS, SUSPICION = "metrics.jsonl", "events.jsonl", "suspicion.jsonl"


class JsonLinesFiles(Callback):
    def __init__(self, folder: Path) -> None:
        self._metrics, self._events, self._suspicion = (_File(folder / name) for name in (METRICS, EVENTS, SUSPICION))
        self._events.cut_after(math.inf)

    def went_back(self, done: int) -> None:
        self._suspicion.cut_after(done)
        if missing := _gaps(self._metrics.cut_after(done), done):
            log.warning(f"{self._metrics.path} lacks steps {missing}. They stay missing, but the model has had them.")

    def recorded(self, record: Record) -> None:
        self._metrics.write(record)

    def happened(self, event: Record) -> None:
        self._events.write(event)

    def judged(self, suspicion: Record) -> None:
        self._suspicion.write(suspicion)

    def sync(self) -> None:
        with writing(self._metrics.path):
            os.fsync(self._metrics.file.fileno())

    def ended(self) -> None:
        for lines in (self._metrics, self._events, self._suspicion):
            lines.file.close()


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A file that is not there has no records."""
    return records_in(path.read_bytes().splitlines()) if path.exists() else []


def records_in(lines: Iterable[bytes]) -> list[dict[str, Any]]:
    """Leave out any that a crash has torn."""
    return list(filter(None, map(_parsed, lines)))


class _File:
    """It gains one whole line at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self.file = path.open("a+b", buffering=0)

    def cut_after(self, last: float) -> list[int]:
        """Cut off a torn line, and the lines of later steps. Return the steps that are left."""
        steps, kept, position = [], 0, 0
        with writing(self.path), self.path.open("rb") as file:
            for line in file:
                position += len(line)
                if line.endswith(b"\n") and (record := _parsed(line)) and record["step"] <= last:
                    steps.append(record["step"])
                    kept = position
            self.file.truncate(kept)
        return steps

    def write(self, record: Record) -> None:
        line = (strict_json(dict(record)) + "\n").encode()
        with writing(self.path):
            while line:
                line = line[self.file.write(line) :]


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            return record
    return None


def _gaps(steps: list[int], done: int) -> str:
    """Word the steps up to `done` that are not among these, as in "3, 7 to 9"."""
    gaps = [(before + 1, after - 1) for before, after in pairwise([0, *sorted(steps), done + 1]) if after > before + 1]
    worded = [str(first) if first == last else f"{first} to {last}" for first, last in gaps[:5]]
    return ", ".join(worded) + (" and more" if len(gaps) > 5 else "")
