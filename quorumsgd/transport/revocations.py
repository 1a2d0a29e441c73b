"""`revoked.json`: for each rank, the serial below which its certificates are void."""

import json
import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from quorumsgd.errors import QuorumError, check_format, reading
from quorumsgd.system.files import strict_json, write_text
from quorumsgd.transport.certificates import Holder

log = logging.getLogger("quorumsgd")

FORMAT = 1
REVOKED = "revoked.json"


def read_revocations(folder: Path) -> dict[str, int]:
    path = folder / REVOKED
    with reading(path, "Copy it again from where the keys were made."), suppress(FileNotFoundError):
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        return {name: int(serial) for name, serial in stored["below"].items()}
    return {}


def write_revocations(folder: Path, below: Mapping[str, int]) -> None:
    listed = {name: str(serial) for name, serial in sorted(below.items())}  # too long for many a JSON reader's numbers
    write_text(folder / REVOKED, strict_json({"format": FORMAT, "below": listed}, indent=1) + "\n")


class Revocations:
    """A server's own list. It learns from the one beside its certificate, and from each newer certificate."""

    def __init__(self, keys_folder: Path | None = None, run_folder: Path | None = None) -> None:
        self._keys_folder, self._run_folder = keys_folder, run_folder
        self._lock, self._problem = threading.Lock(), ""
        self._below = read_revocations(run_folder) if run_folder else {}
        if keys_folder:
            self._raise_to(read_revocations(keys_folder))

    def is_revoked(self, holder: Holder) -> bool:
        return holder.serial < self._below.get(holder.name, 0)

    def refresh(self, seen: list[Holder]) -> None:
        """A file that cannot be read or written now revokes nothing less than before, and does not end the run."""
        try:
            self._raise_to({holder.name: holder.serial for holder in seen})
            if self._keys_folder:
                self._raise_to(read_revocations(self._keys_folder))
        except QuorumError as error:
            if str(error) != self._problem:
                log.warning(error)
            self._problem = str(error)

    def _raise_to(self, serials: Mapping[str, int]) -> None:
        with self._lock:
            if higher := {name: serial for name, serial in serials.items() if serial > self._below.get(name, 0)}:
                self._below = self._below | higher
                if self._run_folder:
                    write_revocations(self._run_folder, self._below)
