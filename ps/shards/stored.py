"""One shard's state on its disk, and which of a server's tensors have a number for each column."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from quorumsgd.compute.optimizer import COUNTERS
from quorumsgd.link.columns import overlap
from quorumsgd.messages import Tensors
from quorumsgd.ps.state import ServerState
from quorumsgd.record.checkpoint import save_tensors
from quorumsgd.record.layout import server_folder
from quorumsgd.record.parts import PARTS, parameter_of, part_name, remove_parts, run_of, sound_part
from quorumsgd.system.files import sync, writing

_WITH_COLUMNS = ("parameters", "momentum", "momenta", "estimates")


@dataclass
class StoredColumns:
    state: ServerState
    out: Path
    owner: int
    rule_has_columns: bool
    initial: Tensors | None  # kept by a shard, since the run may go back to its start

    def has_columns(self, name: str) -> bool:
        """All shards have the other tensors alike, or only the first needs them."""
        if parameter_of(name) is not None:
            return name.rpartition(".")[2] not in COUNTERS
        kind = name.removeprefix("plain.").partition(".")[0]
        return kind in _WITH_COLUMNS or kind == "rule" and self.rule_has_columns

    def without_columns(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.state.state_dict().items() if not self.has_columns(name)}

    def save(self, run: str, is_durable: bool) -> str:
        draft = self._folder / ".partial"
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            save_tensors(
                {name: each for name, each in self.state.state_dict().items() if self.has_columns(name)}, draft
            )
            name = part_name(run, draft)
            path = self._folder / f"{name}.safetensors"
            if is_durable or sound_part(self.out, name) != path:  # or a durable file would give way to one that is not
                if is_durable:
                    sync(draft)
                draft.replace(path)
            if is_durable:
                sync(self._folder)
            draft.unlink(missing_ok=True)
        return name

    def sound_among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if sound_part(self.out, name)]

    def read(self, name: str) -> dict[str, Tensor]:
        path = sound_part(self.out, name)
        assert path is not None, f"the part {name} has gone from {self.out}"
        return load_file(path)

    def load(self, tensors: Tensors) -> None:
        assert self.initial is not None
        self.state.load_state_dict({**self.initial, **tensors})

    def remove_all_but(self, kept: Collection[str]) -> None:
        remove_parts(self._folder, set(map(run_of, kept)), kept)

    @property
    def _folder(self) -> Path:
        return server_folder(self.out, self.owner) / PARTS


def cut(name: str, whole: Tensor, stripe: slice, starts: Sequence[int]) -> Tensor:
    """Return a shard's columns of a single server's tensor. `starts` are the optimizer's parameters' first columns."""
    parameter = parameter_of(name)
    if parameter is None:
        return whole[..., stripe]
    return whole.reshape(-1)[overlap(stripe, slice(starts[parameter], starts[parameter] + whole.numel()))]
