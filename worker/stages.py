"""What happens to a row between the method and the wire: momentum, and then any attack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from quorumsgd.hardware.devices import move
from quorumsgd.messages import ROW
from quorumsgd.task import Form, State, Task


class RowContext(NamedTuple):
    task: Task
    form: Form
    earlier_state: State  # the worker's, before this step


class RowStage(Protocol):
    def __call__(self, row: Tensor, state: State, context: RowContext) -> tuple[Tensor, State]:
        """Return the next stage's row, and the worker's state after this stage."""


@dataclass(frozen=True)
class Momentum:
    """m = beta * m + (1 - beta) * g, with an m of its own for each op and segment. It overwrites the row."""

    beta: float

    def __call__(self, row: Tensor, state: State, context: RowContext) -> tuple[Tensor, State]:
        segments, momenta = context.form.split(row), {}
        for name in context.form.smoothed if self.beta else ():
            key = momentum_key(context.task.op, name)
            momenta[key] = segments[name].mul_(1 - self.beta)
            if key in state:
                momenta[key].add_(move(state[key], row.device), alpha=self.beta)
        return row, state | momenta


def momentum_key(op: str, segment: str) -> str:
    return f"momentum.{op}" + ("" if segment == ROW else f".{segment}")


def joined(segments: Sequence[Tensor]) -> Tensor:
    return segments[0] if len(segments) == 1 else torch.cat(list(segments), dim=-1)
