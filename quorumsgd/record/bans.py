"""`bans.json`. It is written at once and stands apart from the checkpoints, so that going back to one lifts no ban."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from quorumsgd.errors import InputError, check_format, reading
from quorumsgd.system.files import strict_json, write_text

FORMAT = 2
BANS = "bans.json"


class Ban(NamedTuple):
    step: int
    back_to: int | None = None  # the last step that the run may keep, if the worker's work is to be undone


def write_bans(folder: Path, bans: Mapping[int, Ban]) -> None:
    listed = [{"worker": rank, **ban._asdict()} for rank, ban in sorted(bans.items())]
    write_text(folder / BANS, strict_json({"format": FORMAT, "bans": listed}, indent=2) + "\n")


def read_bans(folder: Path, workers: int, f: int) -> dict[int, Ban]:
    path, fix = folder / BANS, "Mend it, or delete it to lift every ban."
    if not path.exists():
        return {}
    with reading(path, fix):
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        bans = {ban["worker"]: Ban(ban["step"], ban.get("back_to")) for ban in stored["bans"]}
    numbers = [number for rank, ban in bans.items() for number in (rank, ban.step, ban.back_to or 0)]
    are_whole = all(type(number) is int for number in numbers)
    if not are_whole or len(bans) > f or not bans.keys() <= set(range(workers)):
        raise InputError(f"{path} must list at most f={f} of the workers 0 to {workers - 1}, each with a step. {fix}")
    return bans
