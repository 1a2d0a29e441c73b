"""A model's `state_dict` as a safetensors file. A module's extra state, if it is no tensor, is JSON in its metadata."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from quorumsgd.errors import InputError
from quorumsgd.record.checkpoint import save_tensors
from quorumsgd.system.files import replacing, writing

EXTRA_STATE = "quorumsgd.extra_state"


def stored_parts(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    """Return the tensors and the metadata. It raises a TypeError or ValueError for state that JSON cannot hold."""
    tensors = {name: value.to_dense() for name, value in state.items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in state.items() if name not in tensors}
    return tensors, {EXTRA_STATE: json.dumps(extra)} if extra else None


def write_model(state: Mapping[str, Any], path: Path) -> str:
    """Return the file's SHA-256."""
    tensors, metadata = stored_parts(state)
    with writing(path), replacing(path) as draft:
        save_tensors(tensors, draft, metadata)
        with draft.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def read_model(path: Path, key: str) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            extra = dict(json.loads((file.metadata() or {}).get(EXTRA_STATE, "{}")))
            return {name: file.get_tensor(name) for name in file.keys()} | extra  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise InputError(
            f"{key}: cannot read {path} ({error}). Name a safetensors file; pickles are never read."
        ) from None


def unwrapped(name: str) -> str:
    """Return a weight's name without what `torch.compile` and DistributedDataParallel add to it."""
    return re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))


def load_model(model: nn.Module, path: Path, key: str) -> None:
    own, stored = model.state_dict(), read_model(path, key)
    if not stored.keys() <= own.keys():
        names = {unwrapped(name): name for name in own}
        stored = {names.get(unwrapped(name), name): value for name, value in stored.items()}
    lazy = {name for name, value in own.items() if nn.parameter.is_lazy(value)}
    if lazy:  # they take their shapes from what they load
        model.load_state_dict({name: stored[name] for name in lazy & stored.keys()}, strict=False)
        own = model.state_dict()
    tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
    places = {name: value.data_ptr() if not value.is_sparse else id(value) for name, value in tensors.items()}
    covered = {places[name] for name in stored.keys() & places.keys()}  # a file may hold one of two tied weights
    problems = [f"it lacks {name}" for name, place in places.items() if place not in covered]
    problems += [f"the model has no {name}" for name in stored if name not in own]
    problems += [
        f"{name} has the shape {tuple(stored[name].shape)}, not {tuple(value.shape)}"
        for name, value in tensors.items()
        if name in stored and stored[name].shape != value.shape
    ]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"{key}: {path} does not fit: {'; '.join(problems[:3])}{more}. Set model to the one saved.")
    sparse = {name: stored[name].to_sparse() for name, value in tensors.items() if value.is_sparse}
    model.load_state_dict(stored | sparse, strict=False)
