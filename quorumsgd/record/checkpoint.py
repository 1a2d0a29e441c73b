"""Checkpoints: a folder for each step, of safetensors files and a JSON manifest, that appears whole or not at all."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from quorumsgd.errors import InputError, cause, check_format
from quorumsgd.messages import Tensors, section
from quorumsgd.record.layout import UNDO
from quorumsgd.record.migrations import upgraded_state
from quorumsgd.record.parts import PARTS, hash_of_file, joined, missing_part, sound_part
from quorumsgd.system.files import strict_json, sync, writing

log = logging.getLogger("quorumsgd")

FORMAT = 2
MANIFEST = "manifest.json"
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def save_tensors(tensors: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. Tensors that share memory, as tied weights do, are stored apart."""
    owners: dict[int, str] = {}
    apart = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        apart[name] = tensor if owners.setdefault(tensor.untyped_storage().data_ptr(), name) == name else tensor.clone()
    with writing(path, SafetensorError):
        path.touch()
        mode = path.stat().st_mode  # safetensors replaces the file with one that only its owner can read
        save_file(apart, path, metadata)
        path.chmod(mode)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    parts: frozenset[str]
    format: int = FORMAT
    upgrade_tensors: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict

    @property
    def is_complete(self) -> bool:
        """Whether it has the state of the workers that took part in its step."""
        return bool(self.state["complete"])

    def worker_state(self, rank: int) -> dict[str, Tensor] | None:
        """Return None if the checkpoint knows nothing of that worker."""
        if f"worker-{rank}" in self.parts:
            return self.tensors(f"worker-{rank}")
        return {} if rank in self._without_state else None

    @cached_property
    def _without_state(self) -> frozenset[int]:
        return frozenset(self.state.get("without_state", ()))

    def model(self) -> dict[str, Tensor]:
        """Return the server's tensors, or those of the plain model if a vote had chosen it."""
        tensors = self.server_tensors()
        return section("plain", tensors) if self.state.get("vote", {}).get("chosen") == "plain" else tensors

    def server_tensors(self) -> dict[str, Tensor]:
        """Those of shards are put together, from the parts under this run's folder."""
        if PARTS not in self.state:
            return self.tensors("server")
        parts = []
        for owner, name in enumerate(self.state[PARTS]["names"]):
            path = sound_part(self.folder.parent.parent, name)
            if path is None:
                raise missing_part(self.folder, owner, name)
            parts.append(load_file(path))
        return self.tensors("server") | joined(parts, self.state[PARTS]["shapes"])

    def tensors(self, part: str) -> dict[str, Tensor]:
        return self.upgrade_tensors(load_file(self.folder / f"{part}.safetensors"))


class Draft:
    """A checkpoint that is being written."""

    def __init__(self, folder: Path, step: int, is_durable: bool = True) -> None:
        self._folder, self._step = folder, step
        self.is_durable = is_durable  # whether it must outlast a power cut, and not only its process
        self.spares: set[int] = set()  # earlier steps to keep, besides the one before it
        self.without_state: list[int] = []  # workers that have said so, and get no file
        self._draft = folder / f".{_name(step)}.partial"
        self.discard()
        with writing(self._draft):
            self._draft.mkdir(parents=True)

    def add(self, part: str, tensors: Tensors) -> None:
        save_tensors(tensors, self._draft / f"{part}.safetensors")

    def commit(self, state: dict[str, Any]) -> None:
        """Make it the newest checkpoint, and keep one earlier one."""
        final = self._folder / _name(self._step)
        with writing(final):
            files = _hashes_in(self._draft)
            if self.without_state:
                state = state | {"without_state": sorted(self.without_state)}
            content = json.loads(strict_json({"step": self._step, "files": files, "state": state}))
            manifest = {"format": FORMAT, "blake3": _hash_json(content), "content": content}
            (self._draft / MANIFEST).write_text(strict_json(manifest, indent=1))
            for path in (*self._draft.iterdir(), self._draft) if self.is_durable else ():
                sync(path)
            if _hashes_in(final) == files:  # it may be the only checkpoint, which must not be gone for a moment
                changed = final
                (self._draft / MANIFEST).replace(final / MANIFEST)
                self.discard()
            else:
                changed = self._folder
                _remove(final)
                self._draft.rename(final)
            if self.is_durable:
                sync(changed)
            steps = saved_steps(self._folder)
            kept = [step for step in steps if step <= self._step][:2]
            for step in set(steps) - set(kept) - self.spares:
                _remove(self._folder / _name(step))

    def discard(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)


def saved_steps(folder: Path) -> list[int]:
    """Return the steps that have a checkpoint, newest first."""
    names = (re.fullmatch(r"step-([0-9]{8,})", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def parts_needed_in(out: Path) -> set[str]:
    """Return the shards' parts that a run's checkpoints name. It checks none, and one may be removed meanwhile."""
    names = set()
    for manifest in (*out.glob(f"checkpoint/step-*/{MANIFEST}"), *out.glob(f"{UNDO}/step-*/{MANIFEST}")):
        with suppress(*_DAMAGE):
            names |= set(json.loads(manifest.read_bytes())["content"]["state"][PARTS]["names"])
    return names


def remove_later(folder: Path, step: int) -> None:
    with writing(folder):
        for later in (saved for saved in saved_steps(folder) if saved > step):
            _remove(folder / _name(later))


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def sound_checkpoints(folder: Path) -> list[Checkpoint]:
    """Return the checkpoints that are whole, newest first. It is an error if there are only damaged ones."""
    sound, damaged = [], []
    for step in saved_steps(folder):
        try:
            sound.append(_verified(folder / _name(step), step))
        except InputError:
            raise
        except _DAMAGE as error:
            if not sound:
                damaged.append(f"the checkpoint {folder / _name(step)} is damaged ({cause(error)})")
    if damaged and not sound:
        raise InputError(f"{'; '.join(damaged)}.\nRestore one from a backup, or start a new run with another --out.")
    for problem in damaged:
        log.warning(f"{problem}, so the run goes on from step {sound[0].step}.")
    return sound


def newest_sound(folder: Path, last: int) -> Checkpoint | None:
    """Return the newest whole checkpoint up to this step."""
    for step in saved_steps(folder):
        with suppress(*_DAMAGE):
            if step <= last:
                return _verified(folder / _name(step), step)
    return None


def _verified(folder: Path, step: int) -> Checkpoint:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    check_format(folder, manifest["format"], FORMAT)
    content = manifest["content"]
    if manifest["blake3"] != _hash_json(content) or content["step"] != step:
        raise ValueError(f"{MANIFEST} does not match its checksum")
    for part, expected in content["files"].items():
        if hash_of_file(folder / f"{part}.safetensors") != expected:
            raise ValueError(f"{part}.safetensors does not match its checksum")
    version, parts = manifest["format"], frozenset(content["files"])
    return Checkpoint(folder, step, upgraded_state(version, content["state"], parts), parts, version)


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _remove(folder: Path) -> None:
    """Take a checkpoint out of sight first, so that a crash cannot leave half of one."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def _hashes_in(folder: Path) -> dict[str, str]:
    return {path.stem: hash_of_file(path) for path in sorted(folder.glob("*.safetensors"))}


def _hash_json(content: Any) -> str:
    return blake3(json.dumps(content, sort_keys=True).encode()).hexdigest()
