"""`bans.json`. It is written at once and stands apart from the checkpoints, so that going back to one lifts no ban."""

import json
from collections.abc import Mapping
from pathlib import Path

from quorumsgd.errors import InputError, check_format, reading
from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
BANS = "bans.json"


def write_bans(folder: Path, bans: Mapping[int, int]) -> None:
    """`bans` has the step at which each rank was banned."""
    listed = [{"worker": rank, "step": step} for rank, step in sorted(bans.items())]
    write_text(folder / BANS, strict_json({"format": FORMAT, "bans": listed}, indent=2) + "\n")


def read_bans(folder: Path, workers: int, f: int) -> dict[int, int]:
    path, fix = folder / BANS, "Mend it, or delete it to lift every ban."
    if not path.exists():
        return {}
    with reading(path, fix):
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        bans = {ban["worker"]: ban["step"] for ban in stored["bans"]}
    are_whole = all(type(number) is int for number in (*bans, *bans.values()))
    if not are_whole or len(bans) > f or not bans.keys() <= set(range(workers)):
        raise InputError(f"{path} must list at most f={f} of the workers 0 to {workers - 1}, each with a step. {fix}")
    return bans
