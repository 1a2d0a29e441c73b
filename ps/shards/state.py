"""The state of all shards, as the first one saves it and takes it back."""

import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quorumsgd.ps.shards.crew import Crew
from quorumsgd.ps.shards.keeper import Keeper
from quorumsgd.ps.shards.orders import ShardLost
from quorumsgd.ps.shards.stored import cut
from quorumsgd.record.checkpoint import Checkpoint, Draft, parts_named_in
from quorumsgd.record.layout import UNDO
from quorumsgd.record.parts import PARTS, joined, missing_part, part_folders, remove_parts, run_of
from quorumsgd.transport.base import StopRequest


@dataclass
class ShardedState:
    crew: Crew
    folder: Path
    stripes: Sequence[slice]
    layout: Sequence[tuple[int, torch.Size]]  # of the whole model's optimizer
    secret: int | None  # of the audits
    patience: float
    stop: StopRequest
    _run: str = field(default_factory=lambda: secrets.token_hex(4))
    _latest: deque[list[str]] = field(default_factory=lambda: deque(maxlen=2))  # whose manifests may be yet to come

    def add_to(self, draft: Draft) -> dict[str, Any]:
        kept = sorted(self._needed().union(*self._latest))
        reports = self.crew.order(Keeper.save, run=self._run, is_durable=draft.is_durable, kept=kept)
        self._latest.append([report.facts["name"] for report in reports])
        draft.add("server", self.crew.keeper.stored.without_columns())
        shapes = [list(shape) for _, shape in self.layout]
        return {PARTS: {"names": self._latest[-1], "starts": self._starts, "shapes": shapes}}

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        self.crew.await_shards(self.patience, self.stop)
        loads = self._loads(checkpoint)
        self.crew.begin_session()
        self.crew.order_each(Keeper.load, dict(enumerate(loads)))
        if self.secret is not None:
            self.crew.order(Keeper.begin_audits, secret=self.secret)

    def tidy(self) -> None:
        kept = sorted(self._needed())
        remove_parts(part_folders(self.folder), kept)  # also those of shards that a resume has done away with
        with suppress(ShardLost):
            self.crew.order(Keeper.tidy, kept=kept)

    @property
    def _starts(self) -> list[int]:
        return [stripe.start for stripe in self.stripes]

    def _needed(self) -> set[str]:
        return parts_named_in(self.folder / "checkpoint") | parts_named_in(self.folder / UNDO)

    def _loads(self, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        """Return each shard's order. Only parts that it lacks, or that have other columns, pass through this one."""
        if checkpoint is None:
            return [{"name": None, "tensors": {}} for _ in self.stripes]
        tensors, parts = checkpoint.tensors("server"), checkpoint.state.get(PARTS)
        if parts is not None:
            self._run = run_of(parts["names"][0])
            if parts["starts"] == self._starts and self._each_has_its_own(parts["names"]):
                return [{"name": name, "tensors": tensors} for name in parts["names"]]
            fetched = [self._fetch(checkpoint, owner, name) for owner, name in enumerate(parts["names"])]
            tensors |= joined(fetched, parts["shapes"])
        return [{"name": None, "tensors": self._columns_of(tensors, stripe)} for stripe in self.stripes]

    def _each_has_its_own(self, names: Sequence[str]) -> bool:
        reports = self.crew.order_each(Keeper.look_for, {owner: {"names": [name]} for owner, name in enumerate(names)})
        return all(report.facts["names"] for report in reports)

    def _fetch(self, checkpoint: Checkpoint, owner: int, name: str) -> dict[str, Tensor]:
        for holder in range(self.crew.shards):
            if self.crew.order_each(Keeper.look_for, {holder: {"names": [name]}})[0].facts["names"]:
                return dict(self.crew.order_each(Keeper.give_part, {holder: {"name": name}})[0].tensors)
        raise missing_part(checkpoint.folder, owner, name)

    def _columns_of(self, tensors: dict[str, Tensor], stripe: slice) -> dict[str, Tensor]:
        has_columns, starts = self.crew.keeper.stored.has_columns, [start for start, _ in self.layout]
        return {name: cut(name, each, stripe, starts) if has_columns(name) else each for name, each in tensors.items()}
