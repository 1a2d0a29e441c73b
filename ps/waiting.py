"""How long a server waits for workers that are on their way: starting, being restarted, or still computing."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quorumsgd.ps.launcher import Launcher
from quorumsgd.ps.pace import TIMES_THE_MEDIAN
from quorumsgd.ps.replies import Gathered
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.caller import COMPUTING, POLL_SECONDS, Caller, Timing

RETRY_SECONDS = 0.5
PATIENCES_TO_START, PATIENCES_TO_COMPUTE = 10, 100  # a process that hangs looks like one that takes long
# For one worker and question. It may have to finish an earlier request first, but one that fails is asked again.
MOST_COMPUTATIONS, MOST_RETURNS = 2, 6


@dataclass(frozen=True)
class Timeouts:
    deadline: float
    patience: float
    grace: float | None


@dataclass
class Allowance:
    """The seconds that a request may take if it is put only once. The pace of most workers bounds that of the rest."""

    caller: Caller
    timeouts: Timeouts
    most_are_in: Callable[[], bool]
    times: float
    least: float

    def __post_init__(self) -> None:
        self._started, self._most_took = self.caller.now(), math.inf

    def __call__(self) -> float:
        if self._most_took == math.inf and self.most_are_in():
            self._most_took = self.caller.now() - self._started
        return max(self.least, min(self.times * self._most_took, PATIENCES_TO_COMPUTE * self.timeouts.patience))


@dataclass
class Waiting:
    timeouts: Timeouts
    caller: Caller
    launcher: Launcher
    stop: StopRequest

    def __post_init__(self) -> None:
        self._typical = math.inf  # the seconds that the median reply took, at the last quorum
        self.begin()

    def begin(self) -> None:
        """Start the count of `patience`, for one question or for the workers to join."""
        self._began = self._last_hope = self.caller.now()
        self._first_quorum = math.inf
        self._computations: dict[int, set[float]] = defaultdict(set)  # when each long one was asked for
        self._returns: Counter[int] = Counter()
        self.timings: dict[int, Timing] = {}

    def note_timings(self, timings: Iterable[Timing]) -> None:
        """A worker's longest time counts, since it answers a repeated request from memory."""
        for timing in timings:
            if timing.seconds >= self.timings.get(timing.peer, timing).seconds:
                self.timings[timing.peer] = timing

    def renew_patience(self) -> None:
        self._last_hope = self.caller.now()

    def is_out_of_patience(self) -> bool:
        return self.caller.now() - self._last_hope > self.timeouts.patience

    def starting(self) -> set[int]:
        is_overdue = self.caller.now() - self._began > PATIENCES_TO_START * self.timeouts.patience
        return set() if is_overdue else self.launcher.starting()

    def computing(self, gathered: Gathered) -> set[int]:
        """Return the workers that lack from these replies only because they need more time."""
        if self._has_computed_too_long():
            return set()
        ranks = {rank for rank, failure in gathered.failures.items() if failure is COMPUTING}
        for rank in ranks:
            self._computations[rank].add(self.caller.asked_at[rank])
        return {rank for rank in ranks if len(self._computations[rank]) <= MOST_COMPUTATIONS + self._returns[rank]}

    def any_computing(self, ranks: set[int]) -> bool:
        return bool(ranks & self.caller.computing()) and not self._has_computed_too_long()

    def not_to_be_replaced(self, gathered: Gathered) -> set[int]:
        """Return those that are computing, and have not had much longer than a spare would need."""
        typical = self._typical if self._typical < math.inf else self._median_seconds([gathered])
        return {rank for rank in self.computing(gathered) if self.caller.now() < self._due(rank, typical)}

    def await_restarts(self, lost: set[int]) -> bool:
        """Wait for those that the launcher brings back, and return whether any has come."""
        lost = {rank for rank in lost if self._returns[rank] < MOST_RETURNS}
        if not lost:
            return False
        end = self.caller.now() + self.timeouts.deadline
        while away := (lost & self.launcher.restartable()) - self.caller.connected():
            if away & self.starting():
                end = self.caller.now() + self.timeouts.deadline
            if self.stop.requested or self.caller.now() > end:
                self._returns.update(dict.fromkeys(away, MOST_RETURNS))
                break
            self.caller.wait(POLL_SECONDS / 4)
        back = lost & self.launcher.restartable() & self.caller.connected()
        if back:
            self._returns.update(back)
            self.renew_patience()
        return bool(back) and not self.stop.requested

    def await_stragglers(self, groups: Sequence[Gathered]) -> bool:
        """With a quorum in hand, wait for those that are only a little slower. Return whether to ask again.

        The others' pace sets the limit, so a worker that only says that it is computing cannot hold the round up.
        """
        self._first_quorum = min(self._first_quorum, self.caller.now() - self._began)
        if any(gathered.values for gathered in groups):
            self._typical = min(self._median_seconds(groups), self._first_quorum)
        computing = {rank for gathered in groups for rank in self.computing(gathered)}
        awaited = {rank for rank in computing if self.caller.is_prompt(rank)}
        end = max((self._due(rank, self._typical) for rank in awaited), default=-math.inf)
        if self.caller.now() < end and not self.stop.requested:
            self._wait_until(lambda: not awaited & self.caller.computing(), end)
            return True
        self.caller.stop_waiting(self._times * self._typical)
        return False

    def pause(self, gathered: Gathered) -> bool:
        """Wait until it is worth asking again. Return False at once if it never will be."""
        if not gathered.failures or any(failure is not COMPUTING for failure in gathered.failures.values()):
            return self.caller.wait(RETRY_SECONDS)
        end = self.caller.now() + min(self.timeouts.deadline, self.timeouts.patience)
        self._wait_until(lambda: not gathered.failures.keys() <= self.caller.computing(), end)
        return True

    @property
    def _times(self) -> float:
        return self.timeouts.grace or TIMES_THE_MEDIAN

    def _has_computed_too_long(self) -> bool:
        return self.caller.now() - self._began > PATIENCES_TO_COMPUTE * self.timeouts.patience

    def _median_seconds(self, groups: Sequence[Gathered]) -> float:
        seconds = [self.timings[rank].seconds for each in groups for rank in each.values.keys() & self.timings.keys()]
        return statistics.median(seconds) if seconds else math.inf

    def _due(self, rank: int, typical: float) -> float:
        return self.caller.asked_at[rank] + self._times * typical

    def _wait_until(self, is_over: Callable[[], bool], end: float) -> None:
        while not is_over() and not self.stop.requested and (left := end - self.caller.now()) > 0:
            self.caller.wait(min(left, POLL_SECONDS))
