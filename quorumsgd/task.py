"""What a round is made of. A result follows from a task, a state and a shard, and from nothing else."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from quorumsgd.messages import ROW, SHARD, Message, Scalar, Tensors

State = dict[str, Tensor]  # part of the checkpoint; replace its tensors, and never change them in place
Counted = Mapping[str, Collection[int]]  # by op, the workers whose results a round has used


class Task(NamedTuple):
    op: str
    step: int
    shard: int  # whose data it is computed on
    tensors: Tensors = {}
    values: Mapping[str, Scalar] = {}

    @classmethod
    def asked_by(cls, request: Message, own_shard: int) -> "Task":
        values = dict(request.values)
        shard = int(values.pop(SHARD, own_shard) or 0)
        return cls(request.op, request.step, shard, request.tensors, values)


class Result(NamedTuple):
    tensors: Tensors = {}
    values: Mapping[str, Scalar] = {}


@dataclass(frozen=True)
class Form:
    """What the result of one op holds."""

    segments: Mapping[str, int] = field(default_factory=dict)  # the row's parts; attacks and rules take each alone
    smoothed: tuple[str, ...] = ()  # the segments that `worker_momentum` applies to
    beside: Mapping[str, int] = field(default_factory=dict)  # the lengths of further tensors
    numbers: tuple[str, ...] = ("loss",)
    flaw: Callable[[Result], str | None] = lambda result: None  # what else is wrong with one of the right shape

    @cached_property
    def length(self) -> int:
        return sum(self.segments.values())

    @cached_property
    def lengths(self) -> dict[str, int]:
        return ({ROW: self.length} if self.segments else {}) | dict(self.beside)

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """Return views of the segments of a row, or of a matrix of rows."""
        if len(self.segments) == 1:
            return dict.fromkeys(self.segments, rows)
        return dict(zip(self.segments, rows.split(list(self.segments.values()), dim=-1), strict=True))


@dataclass(frozen=True)
class Spec:
    """All that the runtime knows of a job's tasks. It holds no data and no model."""

    workers: int
    seed: int
    forms: Mapping[str, Form]  # by op
    dtype: torch.dtype  # of the model and the results, as flat vectors

    @property
    def segments(self) -> list[str]:
        return list(dict.fromkeys(segment for form in self.forms.values() for segment in form.segments))


class Executor(Protocol):
    """A worker and an auditing server run the same one."""

    def run(self, task: Task, state: State) -> tuple[Result, State]:
        """Return the result and the next state. The given state stays as it is."""


class Committed(Protocol):
    """A part of the server that changes only once a round has succeeded, so that a failed one can be made again."""

    def commit(self, counted: Counted) -> None: ...


def with_tensors(tasks: Mapping[int, Task], change: Callable[[Task], Tensors]) -> dict[int, Task]:
    """Replace each task's tensors. Tasks that share theirs also share the new ones, which are made once."""
    made: dict[tuple[str, int], Tensors] = {}
    changed = {}
    for rank, task in tasks.items():
        key = task.op, id(task.tensors)
        if key not in made:
            made[key] = change(task)
        changed[rank] = task if made[key] is task.tensors else task._replace(tensors=made[key])
    return changed
