"""The parts of a sharded checkpoint. Each shard keeps its own in its folder, and shard 0's manifest names them.

A part is named after its run and its content. So none is ever overwritten, and it may lie in any shard's folder.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor

from quorumsgd.errors import InputError
from quorumsgd.messages import Tensors

PARTS = "parts"  # the folder, and the key in a manifest
_OF_A_PARAMETER = re.compile(r"(?:plain\.)?optimizer\.([0-9]+)\..*")


def hash_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]


def part_name(run: str, path: Path) -> str:
    return f"{run}-{hash_of_file(path)}"


def run_of(name: str) -> str:
    return name.partition("-")[0]


def part_folders(out: Path) -> list[Path]:
    return [out / PARTS, *sorted(out.glob(f"server-*/{PARTS}"))]


def sound_part(out: Path, name: str) -> Path | None:
    paths = (folder / f"{name}.safetensors" for folder in part_folders(out))
    return next((path for path in paths if path.is_file() and part_name(run_of(name), path) == name), None)


def remove_parts(folder: Path, runs: Iterable[str], kept: Collection[str]) -> None:
    """It leaves those of other runs alone, since a shard may have been given the wrong folder."""
    for run in runs:
        for path in folder.glob(f"{run}-*.safetensors"):
            if path.stem not in kept:
                path.unlink(missing_ok=True)


def remove_parts_under(out: Path, kept: Collection[str]) -> None:
    """Also those of shards that a resume has done away with. The first shard's own parts show which run this is."""
    runs = {run_of(path.name) for path in (out / PARTS).glob("*.safetensors")}
    for folder in part_folders(out):
        remove_parts(folder, runs, kept)


def missing_part(checkpoint: Path, owner: int, name: str) -> InputError:
    folder = f"server-{owner}/{PARTS}" if owner else PARTS
    return InputError(
        f"the checkpoint {checkpoint} lacks the part of shard {owner}, or that is damaged.\n"
        f"If that shard now has another --out than before, start it with the earlier one. Or else copy "
        f"{folder}/{name}.safetensors from there to the same place under {checkpoint.parent.parent}.\n"
        "Only if that file is gone for good, delete this checkpoint, so that an earlier one is used."
    )


def parameter_of(name: str) -> int | None:
    """Return the number of the parameter that a tensor of the optimizer's state belongs to."""
    match = _OF_A_PARAMETER.fullmatch(name)
    return int(match[1]) if match else None


def joined(parts: Sequence[Tensors], shapes: Sequence[Any]) -> dict[str, Tensor]:
    """Return the tensors as a single server has them. `shapes` are those of the optimizer's parameters."""
    whole = {}
    for name in parts[0]:
        tensor, parameter = torch.cat([part[name] for part in parts], dim=-1), parameter_of(name)
        whole[name] = tensor if parameter is None else tensor.view(shapes[parameter])
    return whole
