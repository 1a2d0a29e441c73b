"""What shards say to each other. The first gives each order to all, itself included, and all report back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from quorumsgd.errors import RunError
from quorumsgd.messages import Message, Tensors

ORDER = "order"
SUM, EVIDENCE = "sum", "evidence"  # what another shard sends the first: its part of a rule's sum, or of an audit


class ShardLost(RunError):
    """The shards no longer hold one model, so all must go back to a checkpoint."""

    def __init__(self, what_happened: str) -> None:
        super().__init__(f"{what_happened}.\nStart every shard again with --resume.")
        self.what_happened = what_happened


class Report(NamedTuple):
    facts: Mapping[str, Any] = {}  # whatever JSON can hold
    tensors: Tensors = {}

    def as_message(self, number: int) -> Message:
        return Message(ORDER, number, self.tensors, {"facts": json.dumps(self.facts)})

    @classmethod
    def of(cls, message: Message) -> "Report":
        return cls(json.loads(str(message.values["facts"])), message.tensors)


Order = Callable[..., Report]  # a method of `Keeper`
