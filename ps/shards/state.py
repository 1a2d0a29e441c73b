"""The state of all shards, as the first one saves it and takes it back."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quorumsgd.errors import InputError
from quorumsgd.messages import Tensors
from quorumsgd.ps.shards.crew import Crew
from quorumsgd.ps.shards.keeper import Keeper
from quorumsgd.ps.shards.orders import ShardLost
from quorumsgd.ps.shards.stored import cut
from quorumsgd.record.checkpoint import Checkpoint, Draft, parts_needed_in
from quorumsgd.record.parts import PARTS, joined, missing_part, run_of
from quorumsgd.record.status import StatusFile
from quorumsgd.system.clock import Clock
from quorumsgd.transport.base import StopRequest, WarnOnce

SECONDS_BETWEEN_LOOKS = 1.0


@dataclass
class ShardedState:
    crew: Crew
    folder: Path
    stripes: Sequence[slice]
    layout: Sequence[tuple[int, torch.Size]]  # of the whole model's optimizer
    secret: int | None  # of the audits
    patience: float
    stop: StopRequest
    initial: Tensors  # the whole models' first parameters, since another host may draw or read other ones
    status: StatusFile
    _has_loaded: bool = False
    _run: str = field(default_factory=lambda: secrets.token_hex(4))
    _latest: deque[list[str]] = field(default_factory=lambda: deque(maxlen=2))  # whose manifests may be yet to come

    def add_to(self, draft: Draft) -> dict[str, Any]:
        kept = sorted(parts_needed_in(self.folder).union(*self._latest))
        reports = self.crew.order(Keeper.save, run=self._run, is_durable=draft.is_durable, kept=kept)
        self._latest.append([report.facts["name"] for report in reports])
        draft.add("server", self.crew.keeper.stored.without_columns())
        shapes = [list(shape) for _, shape in self.layout]
        return {PARTS: {"names": self._latest[-1], "starts": self._starts, "shapes": shapes}}

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        if self.crew.session is None:
            self.status.note_wait("a shard was lost, and must be started again with --resume")
        self.crew.await_shards(self.patience, self.stop)
        loads = self._loads_once_there(checkpoint) if self._has_loaded else self._loads(checkpoint)
        self._has_loaded = True
        self.crew.begin_session()
        self.crew.order_each(Keeper.load, dict(enumerate(loads)))
        if self.secret is not None:
            self.crew.order(Keeper.begin_audits, secret=self.secret)

    def tidy(self) -> None:
        with suppress(ShardLost):
            self.crew.order(Keeper.tidy, kept=sorted(parts_needed_in(self.folder)))

    @property
    def _starts(self) -> list[int]:
        return [stripe.start for stripe in self.stripes]

    def _loads_once_there(self, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        """A shard that has come back with another folder must not end the run, while the operator can mend that."""
        warn_once = WarnOnce()
        for _ in Clock().countdown(self.patience):
            try:
                return self._loads(checkpoint)
            except InputError as lack:
                warn_once(str(lack))
            self.stop.check()
            time.sleep(SECONDS_BETWEEN_LOOKS)
        return self._loads(checkpoint)

    def _loads(self, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        """Return each shard's order. Only parts that it lacks, or that have other columns, pass through this one."""
        tensors = dict(self.initial) if checkpoint is None else checkpoint.tensors("server")
        parts = None if checkpoint is None else checkpoint.state.get(PARTS)
        if checkpoint is not None and parts is not None:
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
