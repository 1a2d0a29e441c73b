"""Notices a file that changes between the naming of a cell and the end of its run."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from quorumsgd.bench.record import record_failure
from quorumsgd.system.files import write_text

SOURCES = "sources.json"
KEPT = (SOURCES, "config.yaml", "log.txt")


def stamp_of(path: str | Path) -> int:
    """Unlike a digest it shows an edit that was undone, whose code a process may still hold."""
    return os.stat(path).st_mtime_ns if os.path.exists(path) else -1


def note_sources(folder: Path, stamps: Mapping[str, int]) -> None:
    if stamps:
        write_text(folder / SOURCES, json.dumps(stamps))


def changed_source(folder: Path) -> str | None:
    stamps = json.loads((folder / SOURCES).read_bytes()) if (folder / SOURCES).exists() else {}
    return next((path for path, stamp in stamps.items() if stamp_of(path) != stamp), None)


def fail_for(source: str, folder: Path, has_run: bool) -> None:
    """What a cell has saved since it began may be the work of other code than its name says."""
    for path in folder.iterdir() if has_run else ():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in KEPT:
            path.unlink()
    record_failure(folder, f"{source} changed while the grid ran. Run the same command with --retry-failed.")
