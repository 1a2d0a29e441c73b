"""Puts requests to the other servers."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from quorumsgd.messages import Message, Tensors
from quorumsgd.ps.replicas.published_states import STATUS, Progress
from quorumsgd.ps.stalls import NoQuorum
from quorumsgd.transport.base import Joined, Left
from quorumsgd.transport.caller import Caller

log = logging.getLogger("quorumsgd")


@dataclass(frozen=True)
class ReplicaOptions:
    steps: int
    servers: int
    f_servers: int
    copies_needed: int
    agree_every: int
    eval_every: int
    early_stop: int | None
    deadline: float
    patience: float


@dataclass(frozen=True)
class Peers:
    options: ReplicaOptions
    caller: Caller

    def ask(self, request: Message, wanted: int, ranks: Collection[int] | None = None) -> dict[int, Message]:
        """Ask these servers, or all. Once `wanted` have replied, one that was late last time is not waited for."""
        if ranks is None:
            ranks = self.caller.connected()
        replies: dict[int, Message] = {}
        for rank, outcome in self.caller.ask(dict.fromkeys(sorted(ranks), request), lambda: len(replies) >= wanted):
            if isinstance(outcome, Message) and outcome.op == request.op:
                replies[rank] = outcome
        self.caller.take_timings()
        changes = self.caller.take_changes()
        if request.step < self.options.steps:  # after the last step they leave in any order
            for change in changes:
                if isinstance(change, Left):
                    log.warning(f"server {change.peer} was lost: {change.detail}.")
                elif not isinstance(change, Joined):
                    log.warning(f"server {change.peer} was {change.detail}.")
        return replies

    def fetch(self, request: Message, wanted: int) -> dict[int, Tensors]:
        replies = self.ask(request, wanted)
        return {rank: reply.tensors for rank, reply in sorted(replies.items()) if reply.step == request.step}

    def progress(self) -> dict[int, Progress]:
        replies = self.ask(Message(STATUS, 0), 2 * self.options.f_servers + 1)
        return {rank: Progress.from_reply(reply) for rank, reply in replies.items()}

    def no_quorum(self, step: int, present: Collection[int]) -> NoQuorum:
        missing = ", ".join(str(rank) for rank in range(self.options.servers) if rank not in present)
        return NoQuorum(
            f"no quorum of servers at step {step}: {self.options.copies_needed} are needed, and servers {missing} are "
            "absent or at another step.\nStart them all, with --resume. If they only need longer, raise patience."
        )
