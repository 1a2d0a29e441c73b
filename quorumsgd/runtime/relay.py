"""Brings the honest rows to attackers that need them. It wraps the transport, so the server's round knows nothing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from quorumsgd.devices import all_finite
from quorumsgd.messages import EXPORT, FORGE, RESTORE, Failure, Message, Outcome, Tensors, prefixed
from quorumsgd.transport.base import Change, Transport


@dataclass
class Relay:
    """Everyone first answers honestly, at the same time. The attackers then replace their rows."""

    inner: Transport
    attackers: int
    same_for_all: bool
    row_length: int
    rule_state: Callable[[], Tensors] = dict

    def ask(self, requests: Mapping[int, Message], enough: Callable[[], bool]) -> Iterator[tuple[int, Outcome]]:
        request = next(iter(requests.values()))
        if request.op in (EXPORT, RESTORE):
            yield from self.inner.ask(requests, enough)
            return
        held: dict[int, Message] = {}
        honest: dict[int, torch.Tensor] = {}
        for rank, outcome in self.inner.ask(requests, enough):
            row = outcome.tensors.get("row") if isinstance(outcome, Message) else None
            if isinstance(outcome, Message) and row is not None and row.shape == (self.row_length,):
                if rank < self.attackers:
                    held[rank] = outcome
                    continue
                if all_finite(row):
                    honest[rank] = row
            yield rank, outcome
        if not honest:  # there is nothing to forge from, and no quorum either
            yield from held.items()
        elif held:
            rows = torch.stack([honest.pop(rank) for rank in sorted(honest)])
            state = prefixed("rule", {name: tensor.cpu() for name, tensor in self.rule_state().items()})
            yield from self._forge(held, Message(FORGE, request.step, {"honest": rows, **state}, {"op": request.op}))

    def connected(self) -> set[int]:
        return self.inner.connected()

    def absence(self, rank: int) -> str:
        return self.inner.absence(rank)

    def changes(self) -> list[Change]:
        return self.inner.changes()

    def wait(self, seconds: float) -> bool:
        return self.inner.wait(seconds)

    def close(self, finished: bool) -> None:
        self.inner.close(finished)

    def _forge(self, held: dict[int, Message], request: Message) -> Iterator[tuple[int, Outcome]]:
        while held:
            forgers = [min(held)] if self.same_for_all else sorted(held)
            for forger, forged in self.inner.ask(dict.fromkeys(forgers, request), lambda: False):
                if isinstance(forged, Failure):
                    del held[forger]
                    yield forger, forged
                    continue
                for rank in sorted(held) if self.same_for_all else [forger]:
                    reply = held.pop(rank)
                    yield rank, replace(reply, tensors={**reply.tensors, **forged.tensors})
