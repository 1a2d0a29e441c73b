"""What servers and workers say to each other, and what can come of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

Scalar = bool | int | float | str | None
Tensors = Mapping[str, Tensor]

# The runtime's own operations. A training method adds its own, such as "grad".
HELLO, EXPORT, RESTORE, FORGE, ERROR = "hello", "export", "restore", "forge", "error"
SCORE, REPORT = "score", "report"  # a request to score models on held-out data, and the value that answers it
BUSY = "busy"  # in place of a reply that is not ready. The server then asks for it with the value POLL
POLL = "poll"
SOONEST_BUSY = 0.05  # seconds after a request. No sound worker says it sooner, so none can keep a server polling
ROW = "row"  # the tensor of a reply that rules and attacks work on, and the usual name of its one segment
SHARD = "shard"  # a value of a request for another shard than the worker's own
LABELS = "labels"  # a value of a reply: how many labels its gradient is the mean over, and so what it weighs
SAMPLES = "samples"  # a value of a reply under `weigh_sites: size`: how many its worker trains on
CUT_SHORT = "cut_short"  # a value of a reply whose worker has run out of time: how many local steps it made

# What every transport can carry.
MOST_TENSORS, MOST_DIMENSIONS, LONGEST_NAME = 16_384, 8, 200
DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int32, torch.int64),
)


class Stateful(Protocol):
    """A part of the server whose tensors go into a checkpoint."""

    def state_dict(self) -> Tensors: ...

    def load_state_dict(self, state: Tensors) -> None: ...


@dataclass(frozen=True)
class Message:
    """A request, or the reply to one. Nobody changes its tensors once it is sent. They may be on a GPU."""

    op: str
    step: int
    tensors: Tensors = field(default_factory=dict)
    values: Mapping[str, Scalar] = field(default_factory=dict)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class Failure:
    """Why a request has no usable reply."""

    kind: Literal["rejected", "late", "lost"]
    detail: str
    proven: bool = False  # no sound peer sends this, so it counts against f
    overflow: bool = False  # the numbers are out of range, as they are for everyone once a model diverges
    in_attack: bool = False  # the worker says that its attack plug-in failed


@dataclass(frozen=True)
class Delayed:
    """A reply that an attacker holds back."""

    reply: Message
    seconds: float


class Crash:
    """An attacker's order to die instead of replying."""


Answer = Message | Delayed | Crash
Outcome = Message | Failure


def error_reply(request: Message, reason: str, in_attack: bool = False) -> Message:
    return Message(ERROR, request.step, values={"error": reason[:2000], "in_attack": in_attack})


def plain_op(op: str) -> str:
    """Return what a method's op is called when it is for the plain model of a vote."""
    return f"plain.{op}"


def is_plain_op(op: str) -> bool:
    return op.startswith(plain_op(""))


def is_model(name: str) -> bool:
    return name.startswith("parameters")


def are_equal(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(one[n].dtype == other[n].dtype and one[n].equal(other[n]) for n in one)


def copy_held_by(copies: Sequence[Tensors], holders: int) -> Tensors | None:
    """Return a copy that occurs at least so often, bit for bit."""
    return next((copy for copy in copies if sum(are_equal(copy, other) for other in copies) >= holders), None)


def prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """Return the tensors that `prefixed` put under a prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
