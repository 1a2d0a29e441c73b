"""`evicted/`: a file for each worker that is shut out. Whoever can write to the run's folder can make or delete one."""

import os
from pathlib import Path

from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
EVICTED = "evicted"


def write_eviction(folder: Path, rank: int) -> None:
    (folder / EVICTED).mkdir(exist_ok=True)
    write_text(folder / EVICTED / f"worker-{rank}", strict_json({"format": FORMAT}) + "\n")


def remove_eviction(folder: Path, rank: int) -> None:
    (folder / EVICTED / f"worker-{rank}").unlink(missing_ok=True)


def read_evictions(folder: Path, workers: int) -> set[int]:
    """A server calls this in every round."""
    try:
        names = set(os.listdir(os.path.join(folder, EVICTED)))
    except (FileNotFoundError, NotADirectoryError):
        return set()
    return {rank for rank in range(workers) if f"worker-{rank}" in names} if names else set()
