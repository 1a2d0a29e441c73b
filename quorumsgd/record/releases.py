"""`privacy.json`. It stands apart from the checkpoints, since going back to one takes back no model that was seen."""

import json
from pathlib import Path

from quorumsgd.errors import InputError, check_format, reading
from quorumsgd.record.json_lines import METRICS, read_lines
from quorumsgd.system.files import sync, write_text, writing

FORMAT = 1
RELEASES = "privacy.json"


class Releases:
    """How many noisy models a run has made, over all its starts."""

    def __init__(self, folder: Path, resumed_at: int) -> None:
        self._path = folder / RELEASES
        if self._path.exists():
            self.count = max(self._read(), resumed_at)
        else:  # a new run, or the file is gone
            self.count = max([resumed_at, *(line["step"] for line in read_lines(folder / METRICS))])
            self._write()

    def add_one(self) -> None:
        """Return only once it is on disk."""
        self.count += 1
        self._write()

    def _write(self) -> None:
        write_text(self._path, json.dumps({"format": FORMAT, "released_models": self.count}) + "\n")
        with writing(self._path):
            sync(self._path.parent)

    def _read(self) -> int:
        fix = "Restore it, or delete it to count only the steps in metrics.jsonl."
        with reading(self._path, fix):
            stored = json.loads(self._path.read_bytes())
            check_format(self._path, stored["format"], FORMAT)
            count = stored["released_models"]
        if type(count) is not int or count < 0:
            raise InputError(f"{self._path} is damaged: released_models must be a whole number. {fix}")
        return count
