"""Puts an errand to the workers: a request that changes no training state, and counts for no tally."""

from collections.abc import Mapping
from dataclasses import dataclass

from quorumsgd.messages import Message, Outcome
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.waiting import Allowance, Timeouts

TIMES_THE_OTHERS = 10  # a site may have that much more to do than most


@dataclass(frozen=True)
class Poll:
    roster: Roster
    timeouts: Timeouts

    def present(self) -> set[int]:
        return self.roster.reachable() - self.roster.barred()

    def ask(self, requests: Mapping[int, Message]) -> dict[int, Outcome]:
        """Once all but f have answered, their pace bounds the wait for those that say that they are busy."""
        caller, outcomes = self.roster.caller, dict[int, Outcome]()
        most = max(1, len(requests) - self.roster.options.f)
        allowed = Allowance(
            caller, self.timeouts, lambda: len(outcomes) >= most, TIMES_THE_OTHERS, self.timeouts.deadline
        )
        for rank, outcome in caller.ask(requests, allowed=allowed):
            outcomes[rank] = outcome
        caller.forget_timings({request.op for request in requests.values()})
        return outcomes
