"""Whether several servers stop early at a step. Their scores can differ, and a liar can tell each another thing.

This is the phase king agreement of Berman, Garay and Perry, for 3f + 1 servers or more. A first round of wishes comes
before it, so that a run stops only if an honest server wishes it, and so that going on takes one message.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from quorumsgd.messages import Message, Scalar
from quorumsgd.ps.replicas.peers import Peers
from quorumsgd.ps.replicas.published_states import GO, POLL_SECONDS, STOP, UNSURE, VOTE, PublishedStates

DEADLINES_FOR_A_ROUND = 3  # more than a liar can hold one server back behind the others


class Rounds(Protocol):
    def exchange(self, vote: str) -> Counter[Scalar]:
        """Cast a vote in the next round, and count all votes of that round."""

    def hear_leader(self, vote: str, leader: int, is_needed: bool) -> Scalar:
        """Cast a vote in the next round, and return the leader's if it is needed and comes in time."""


def agree_on_stop(wish: str, rounds: Rounds, servers: int, f: int) -> str:
    """Return STOP or GO, and the same on every honest server. If they all have one wish, it is that."""
    quorum = servers - f
    wishes = rounds.exchange(wish)
    if wishes[STOP] <= f:  # then no honest server has seen a quorum for it
        return GO
    choice = STOP if wishes[STOP] >= quorum else GO
    for leader in range(f + 1):  # one of them is honest, and after its turn all have the same choice
        choices = rounds.exchange(choice)
        confirmations = rounds.exchange(_held_by(quorum, choices))
        choice = _held_by(quorum, confirmations)
        advice = STOP if confirmations[STOP] > f else GO
        leaders_advice = rounds.hear_leader(advice, leader, is_needed=choice == UNSURE)
        if choice == UNSURE:
            choice = STOP if leaders_advice == STOP else GO
    return choice


def rounds_in_a_vote(f: int) -> int:
    return 1 + 3 * (f + 1)


def _held_by(quorum: int, votes: Counter[Scalar]) -> str:
    return next((vote for vote in (STOP, GO) if votes[vote] >= quorum), UNSURE)


@dataclass
class PeerRounds:
    """The rounds of one step's vote. They end by a timetable, so that no liar can make an honest server miss one."""

    step: int
    rank: int
    peers: Peers
    published: PublishedStates
    at_stall: Callable[[], None]  # raises if there is no point in waiting

    def __post_init__(self) -> None:
        self._started = self.published.clock.now()
        self._quorum = self.peers.options.servers - self.peers.options.f_servers
        self._number = -1

    def exchange(self, vote: str) -> Counter[Scalar]:
        options, votes = self.peers.options, self._cast(vote)
        while True:
            self._collect(votes)
            counts = Counter(votes.values())
            if len(votes) == options.servers or max(counts.values()) >= self._quorum:  # no other vote would matter
                return counts
            if self._seconds_overdue() > 0 and len(votes) >= self._quorum:
                return counts
            if self._seconds_overdue() > options.patience:
                raise self.peers.no_quorum(self.step, votes)
            self._pause()

    def hear_leader(self, vote: str, leader: int, is_needed: bool) -> Scalar:
        votes = self._cast(vote)
        while is_needed:
            self._collect(votes)
            if leader in votes or self._seconds_overdue() > 0:
                break
            self._pause()
        return votes.get(leader)

    def _cast(self, vote: str) -> dict[int, Scalar]:
        self._number += 1
        self.published.cast(self.step, vote)
        return {self.rank: vote}

    def _collect(self, votes: dict[int, Scalar]) -> None:
        """It asks even those whose vote it has, so that they stay for the later rounds once they have finished."""
        request = Message(VOTE, self.step, values={"round": self._number})
        for rank, reply in self.peers.ask(request, self._quorum - 1).items():
            votes.setdefault(rank, reply.values.get(VOTE))

    def _seconds_overdue(self) -> float:
        allowed = (self._number + 1) * DEADLINES_FOR_A_ROUND * self.peers.options.deadline
        return self.published.clock.now() - self._started - allowed

    def _pause(self) -> None:
        self.at_stall()
        self.published.pause(POLL_SECONDS)
