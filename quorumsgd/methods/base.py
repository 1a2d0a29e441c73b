"""A training method is a server half and a worker half. The runtime gives both deadlines, checks and attacks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quorumsgd.data.shard import Shard
from quorumsgd.messages import Message, Tensors
from quorumsgd.methods.learner import Learner


class Replies(Protocol):
    """The checked replies of a quorum."""

    def median(self, name: str) -> float:
        """Combine a number that each worker reported."""

    def median_tensors(self) -> dict[str, Tensor]:
        """Combine, coordinate by coordinate, each tensor that came beside the row."""


class RoundContext(Protocol):
    """What the runtime does for the server half."""

    @property
    def learner(self) -> Learner: ...

    def ask(self, op: str, step: int, payload: Tensors, beside_row: Mapping[str, int]) -> Replies:
        """Wait for a quorum of replies, each with a row of the model's size and tensors of the given lengths."""

    def aggregate(self, replies: Replies, step: int) -> Tensor:
        """Apply the configured rule to the rows, with the f that holds for them."""

    def update(self, vector: Tensor, step: int) -> None:
        """Step the optimizer with the vector as the gradient."""


@dataclass(frozen=True)
class Site:
    """What a worker has to work with."""

    learner: Learner
    shard: Shard
    accumulate: int


class Method(ABC):
    """Its fields are its options."""

    @abstractmethod
    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        """Make one update on the server, changing nothing before the last `ask`. Return `loss` and other scalars."""

    @abstractmethod
    def handle(self, site: Site, request: Message) -> Message:
        """Answer on a worker, with the tensor `row`, which points uphill like a gradient, and the value `loss`."""
