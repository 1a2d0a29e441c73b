"""With several servers, a worker acts on a request only once enough of them have sent it, and merges their copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from quorumsgd.messages import RESTORE, Message, Tensors, copy_held_by
from quorumsgd.system.clock import Clock


class NoMajority(Exception):
    """Too few servers sent this request."""


class ServerVote:
    def __init__(
        self, needed: int, faulty: int, deadline: float, merge: Callable[[Sequence[Tensors]], Tensors], clock: Clock
    ) -> None:
        self._needed, self._faulty, self._merge = needed, faulty, merge
        self._seconds = deadline / 2  # the other half is for computing
        self._changed = clock.condition()
        self._present: set[int] = set()
        self._tardy: set[int] = set()  # they missed a vote, and are not waited for until they make one
        # A vote stands after its wait is over, or servers that retry out of step would never make a majority.
        # Each server has one for a restore and one for training, so a liar cannot fill the memory.
        self._votes: dict[tuple[int, bool], Message] = {}
        self._decided: Message | None = None

    def presence(self, server: int, present: bool) -> None:
        with self._changed:
            (self._present.add if present else self._present.discard)(server)
            self._votes = {key: vote for key, vote in self._votes.items() if key[0] != server}
            if not self._present:  # the whole job may start again from an earlier step
                self._decided = None
                self._tardy.clear()
            self._changed.notify_all()

    def cast(self, server: int, request: Message) -> Message:
        """Wait for the other servers' copies of this request, and return the merged one."""
        with self._changed:
            if self._decided is not None and request.step < self._decided.step and request.op != RESTORE:
                raise NoMajority(f"the other servers are at step {self._decided.step} already")
            if not self._is_decided(request):
                self._votes[server, request.op == RESTORE] = request
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_decided(request) or self._is_complete(request), self._seconds)
            if not self._is_decided(request):
                self._decide(request)
            self._tardy.discard(server)
            assert self._decided is not None
            return self._decided

    def _voters(self, request: Message) -> list[int]:
        return sorted(server for (server, _), vote in self._votes.items() if _same_question(vote, request))

    def _is_decided(self, request: Message) -> bool:
        return self._decided is not None and _same_question(self._decided, request)

    def _is_complete(self, request: Message) -> bool:
        voters = self._voters(request)
        return len(voters) >= self._needed and self._present - self._tardy <= set(voters)

    def _decide(self, request: Message) -> None:
        voters = self._voters(request)
        if len(voters) < self._needed:
            raise NoMajority(f"only {len(voters)} servers sent it this step's request, and it needs {self._needed}")
        self._tardy |= self._present - set(voters)
        copies = [self._votes[server, request.op == RESTORE].tensors for server in voters]
        self._decided = replace(request, tensors=self._merged(request.op, copies))
        self._votes = {
            key: vote for key, vote in self._votes.items() if vote.op != RESTORE and not self._is_decided(vote)
        }
        self._changed.notify_all()

    def _merged(self, op: str, copies: Sequence[Tensors]) -> Tensors:
        if op == RESTORE:  # an honest server has the worker's own state to the bit, or has none
            return copy_held_by(copies, self._faulty + 1) or {}
        return self._merge(copies)


def _same_question(one: Message, other: Message) -> bool:
    return (one.op, one.step, one.values) == (other.op, other.step, other.values)
