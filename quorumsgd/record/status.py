"""`status.json`: the step and each worker's state, as a running server last saw them."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path

FORMAT = 1
STATUS = "status.json"
SECONDS_BETWEEN_STEPS = 0.2  # a change of state is written at once


class StatusFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._draft = folder / STATUS, folder / f".{STATUS}.partial"
        self._written: tuple[list[str], str | None] = [], None
        self._written_at, self._done = -math.inf, 0

    def write(self, done: int, states: list[str], waiting: str | None) -> None:
        """It is not worth a wait for the disk, nor the end of a run."""
        self._done = done
        if (states, waiting) != self._written or time.monotonic() - self._written_at > SECONDS_BETWEEN_STEPS:
            self._written, self._written_at = (states, waiting), time.monotonic()
            with suppress(OSError):
                self._draft.write_text(
                    json.dumps({"format": FORMAT, "step": done, "states": states, "waiting": waiting})
                )
                self._draft.replace(self._path)

    def note_wait(self, reason: str) -> None:
        """All else stays as it was last written, if it has been."""
        if self._written[0]:
            self.write(self._done, self._written[0], reason)

    def remove(self) -> None:
        for path in (self._path, self._draft):
            with suppress(OSError):
                path.unlink()


def read_status(folder: Path) -> tuple[int, list[str], str | None] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / STATUS).read_bytes())
        return int(stored["step"]), list(map(str, stored["states"])), stored.get("waiting")
    return None
