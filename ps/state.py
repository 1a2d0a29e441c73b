"""All the tensors that a server carries from step to step, under the names that a checkpoint gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from quorumsgd.compute.learner import Learner
from quorumsgd.messages import Stateful, Tensors, prefixed, section
from quorumsgd.record.checkpoint import Checkpoint, Draft
from quorumsgd.task import Counted, State


@dataclass
class MethodState:
    """What a method keeps on the server. A round works on the `draft`."""

    draft: State = field(default_factory=dict)
    _kept: State = field(default_factory=dict)

    def commit(self, counted: Counted) -> None:
        self._kept = dict(self.draft)

    def state_dict(self) -> Tensors:
        return self._kept

    def load_state_dict(self, state: Tensors) -> None:
        self._kept = {name: tensor.clone() for name, tensor in state.items()}
        self.draft = dict(self._kept)


@dataclass(frozen=True)
class ServerState:
    learner: Learner
    parts: Mapping[str, Stateful]

    def state_dict(self) -> Tensors:
        """Return it on the CPU, and not through `move`: torch never frees pinned memory. Later steps leave it alone."""
        state = self.learner.snapshot()
        for name, part in self.parts.items():
            state |= prefixed(name, part.state_dict())
        return {name: tensor.cpu() for name, tensor in state.items()}

    def load_state_dict(self, state: Tensors) -> None:
        self.learner.load(state)
        for name, part in self.parts.items():
            part.load_state_dict(section(name, state))

    def add_to(self, draft: Draft) -> dict[str, Any]:
        draft.add("server", self.state_dict())
        return {}

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """None is the start, and leaves the tensors as they are."""
        if checkpoint is not None:
            self.load_state_dict(checkpoint.server_tensors())

    def tidy(self) -> None:
        """It keeps nothing on other hosts."""


class SavedState(Protocol):
    def add_to(self, draft: Draft) -> dict[str, Any]:
        """Return what the manifest should say of it."""

    def go_back_to(self, checkpoint: Checkpoint | None) -> None: ...

    def tidy(self) -> None:
        """Remove from other hosts what no checkpoint needs any more."""
