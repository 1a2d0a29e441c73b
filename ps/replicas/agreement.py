"""Agreement among several servers: on the step to start from, on the model and the state, and on an early stop."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.messages import Message, Tensors, are_equal, copy_held_by, section
from quorumsgd.ps.replicas.history import agreed_records
from quorumsgd.ps.replicas.middle_state import in_commonest_layout, middle_state, padded_like
from quorumsgd.ps.replicas.peers import Peers
from quorumsgd.ps.replicas.published_states import (
    GO,
    LEVEL,
    MODEL,
    POLL_SECONDS,
    STATE,
    STOP,
    Progress,
    PublishedStates,
    model_of,
)
from quorumsgd.ps.replicas.stop_vote import PeerRounds, agree_on_stop
from quorumsgd.ps.state import ServerState
from quorumsgd.ps.waiting import PATIENCES_TO_COMPUTE, RETRY_SECONDS
from quorumsgd.record.callbacks import Record
from quorumsgd.transport.base import StopRequest

log = logging.getLogger("quorumsgd")

DEADLINES_WITHOUT_HOLDING = 10  # for a server that was waited for in vain


@dataclass
class Behind(Exception):
    """The other servers have gone on, and this one has taken their state."""

    records: list[dict[str, Any]]  # of the steps that this server has missed
    are_under_way: bool  # otherwise they have only just resumed, and are yet to set the workers back


@dataclass
class Ahead(Exception):
    """The servers have resumed from different steps, and this one must go back to an earlier checkpoint."""

    step: int


@dataclass
class Replicas:
    rank: int
    peers: Peers
    published: PublishedStates
    state: ServerState
    model_rule: Chain
    serve: Callable[[Tensors, int], Tensors]  # only a Byzantine server alters anything
    workers_wait_for_quorum: bool  # of servers. Otherwise each server makes the steps between two merges on its own
    stop: StopRequest

    def __post_init__(self) -> None:
        self.options, self._now = self.peers.options, self.published.clock.now
        self._started = self._now()
        self._starts: Collection[int] = ()
        self._not_held_until: dict[int, float] = {}

    def start_at(self, step: int, starts: Collection[int]) -> None:
        """Tell the others where this server stands, and all the steps that it could start from."""
        self._starts = starts
        self.published.forget_votes()
        self._publish(self._progress_at_start(step, is_settled=False))

    def await_common_start(self, has_ended: bool) -> None:
        """Return once enough servers stand at this one's step, or raise Behind or Ahead."""
        options, step, started = self.options, self._progress.step, self._now()
        if has_ended:
            self.published.close_vote(step, STOP)
        while True:
            others = self._realign()
            level = {self.rank} | {rank for rank, progress in others.items() if progress.step == step}
            if has_ended:  # another server may still need this one's state
                is_ready = len(level) == options.servers or self._all_have_had_time()
            else:
                level |= self._set_out_early(others, step)
                is_ready = len(level) >= options.copies_needed and self._progress.is_settled
            if is_ready:
                return
            self.stop.check()
            if self._now() - started > options.patience:
                raise self.peers.no_quorum(step + 1, level)
            self.published.pause(POLL_SECONDS)

    def check_in_step(self, *_: object) -> None:
        """Raise Behind or Ahead if that is why this server is getting nowhere."""
        self._realign()

    def finish_step(self, record: Record) -> dict[str, float]:
        """Publish the step, and take over the servers' common model if it is time to. Return what to record of that."""
        options, step = self.options, record["step"]
        may_stop = options.early_stop is not None and step % options.eval_every == 0
        if not may_stop:
            self.published.close_vote(step, GO)  # for a server that joins at this step
        self.published.history.recorded(record)
        is_merge = step % options.agree_every == 0 or step == options.steps or may_stop
        own = self._publish(Progress(step), is_merge)
        self._hold_for_those_catching_up(step)
        return {"drift": self._merge(step, own)} if is_merge else {}

    def agree_to_stop(self, wishes_to: bool) -> bool:
        """Return whether the run ends at this step, or raise Behind or Ahead."""
        step = self._progress.step
        rounds = PeerRounds(step, self.rank, self.peers, self.published, self._check_at_stall)
        outcome = agree_on_stop(STOP if wishes_to else GO, rounds, self.options.servers, self.options.f_servers)
        self.published.close_vote(step, outcome)
        return outcome == STOP

    def fetch_best(self, step: int) -> Tensors | None:
        """Return the model of a step that this server has missed, if enough others keep it as their best."""
        faulty = self.options.f_servers
        copies = self.peers.fetch(Message(MODEL, step, values={"best": True}), 2 * faulty + 1)
        return middle_state(list(copies.values()), faulty)

    @property
    def _progress(self) -> Progress:
        assert self.published.progress is not None
        return self.published.progress

    def _progress_at_start(self, step: int, is_settled: bool) -> Progress:
        earlier = sorted((start for start in self._starts if start < step), reverse=True)
        return Progress(step, tuple(earlier), is_settled, is_under_way=False)

    def _publish(self, progress: Progress, is_merge: bool = False) -> Tensors:
        state = self.state.state_dict()
        self.published.publish(progress, self.serve(state, progress.step), is_merge)
        return state

    def _check_at_stall(self) -> None:
        self.check_in_step()
        self.stop.check()

    def _set_out_early(self, others: dict[int, Progress], step: int) -> set[int]:
        """Return the servers that have gone on towards the next merge, to wait there for this one."""
        if self.workers_wait_for_quorum:
            return set()
        next_merge = step - step % self.options.agree_every + self.options.agree_every
        return {rank for rank, each in others.items() if each.is_under_way and step < each.step <= next_merge}

    def _merge(self, step: int, own: Tensors) -> float:
        """Take over the servers' common model, and return how far this one's was from it."""
        faulty, own_model = self.options.f_servers, model_of(own)
        copies = self._models_of(step, own_model)
        differing = sum(not are_equal(copy, own_model) for copy in copies)
        if not differing:
            return 0.0
        model = merge_copies(copies, self.model_rule, faulty)
        drift = float((model["parameters"] - own["parameters"]).norm())
        if drift != 0 or differing > faulty:  # liars alone cause neither
            self._merge_states(step, own, model)
        self.state.learner.load(model)
        return drift

    def _models_of(self, step: int, own: Tensors) -> list[Tensors]:
        needed, started = self.options.copies_needed, self._now()
        last_heard: dict[int, float] = {}  # from each server that is behind
        while True:
            copies = {self.rank: own} | self.peers.fetch(Message(MODEL, step), needed - 1)
            if len(copies) >= needed:
                return [copies[rank] for rank in sorted(copies)]
            others = self.peers.progress()
            self._catch_up_if_behind(others, recorded=step - 1)
            self.stop.check()
            last_heard |= {rank: self._now() for rank, each in others.items() if each.is_under_way and each.step < step}
            on_their_way = {rank for rank, time in last_heard.items() if self._now() - time < self.options.patience}
            may_come = len(copies.keys() | on_their_way) >= needed  # they may be waiting for a worker that computes
            patience = self.options.patience * (PATIENCES_TO_COMPUTE if may_come else 1)
            if self._now() - started > patience or not self.peers.caller.wait(RETRY_SECONDS):
                raise self.peers.no_quorum(step, copies)

    def _merge_states(self, step: int, own: Tensors, model: Tensors) -> None:
        """What moved the model away has also entered the optimizer and the rule, which would move it away again.

        A state that matters shows in the model, so if too few copies come now, the next merge tries again.
        """
        faulty = self.options.f_servers
        replies = self.peers.fetch(Message(STATE, step, values={"after": step - 1}), 2 * faulty)
        copies = {self.rank: own} | {rank: section("state", reply) for rank, reply in replies.items()}
        state = middle_state([copies[rank] for rank in sorted(copies)], faulty)
        if state is not None and not are_equal({**state, **model}, {**own, **model}):
            self.state.load_state_dict(state)

    def _hold_for_those_catching_up(self, step: int) -> None:
        """Fetching a state can take longer than making a step, so a server that lags could otherwise never arrive."""
        asked = self.published.take_those_catching_up()
        held = {rank for rank in asked if self._not_held_until.get(rank, 0) <= self._now()}
        if not held:
            return
        replies = self.peers.ask(Message(LEVEL, step), len(held), held)
        arrived = {rank for rank, reply in replies.items() if reply.step >= step}
        for rank in held - arrived:
            self._not_held_until[rank] = self._now() + DEADLINES_WITHOUT_HOLDING * self.options.deadline

    def _realign(self) -> dict[int, Progress]:
        others, own = self.peers.progress(), self._progress
        self._catch_up_if_behind(others, recorded=own.step)
        have_all_answered = len(others) == self.options.servers - 1
        if not own.is_under_way and (have_all_answered or self._all_have_had_time()):
            common = self._common_step([own, *others.values()])
            if common in own.earlier:
                raise Ahead(common)
            self.published.progress = own._replace(is_settled=True)
        return others

    def _common_step(self, reports: Sequence[Progress]) -> int:
        """Return the newest step that enough servers can start from, or else that enough can pass on to the rest."""
        holders = Counter(step for each in reports for step in {each.step, *each.earlier})
        for least in (self.options.copies_needed, self.options.f_servers + 1):
            steps = [step for step, count in holders.items() if count >= least]
            if steps:
                return max(steps)
        return self._progress.step

    def _all_have_had_time(self) -> bool:
        return self._now() - self._started > self.options.deadline

    def _catch_up_if_behind(self, others: dict[int, Progress], recorded: int) -> None:
        """Take the highest step that some honest server has reached and will not go back from, and raise Behind."""
        faulty = self.options.f_servers
        steps = sorted((each.step for each in others.values() if each.is_settled), reverse=True)
        if len(steps) <= faulty or not self._progress.step < steps[faulty] <= self.options.steps:
            return
        step = steps[faulty]
        copies = self.peers.fetch(Message(STATE, step, values={"after": recorded}), 2 * faulty + 1).values()
        state = self._trusted([section("state", copy) for copy in copies])
        if state is None:
            return
        log.warning(f"server {self.rank} was at step {recorded}, and takes the others' state of {step}.")
        self.state.load_state_dict(state)
        are_under_way = sum(each.is_under_way for each in others.values()) > faulty
        self._publish(Progress(step) if are_under_way else self._progress_at_start(step, is_settled=True))
        records = agreed_records([section("history", copy) for copy in copies], recorded, step, faulty)
        raise Behind(records, are_under_way)

    def _trusted(self, copies: Sequence[Tensors]) -> Tensors | None:
        """Return a state in which each number lies between honest servers' numbers, if these copies give one."""
        faulty = self.options.f_servers
        state = copy_held_by(copies, faulty + 1)
        if state is not None:
            return state
        alike = in_commonest_layout(copies)
        if faulty < len(alike) <= 2 * faulty and self.options.servers > 3 * faulty:
            # The faulty may be silent while the others cannot go on without this one. Its own old state is honest too.
            log.warning(f"only {len(alike)} servers gave their state, and they differ, so this one's joins the median.")
            alike += [padded_like(self.state.state_dict(), alike[0])] * (2 * faulty + 1 - len(alike))
        return middle_state(alike, faulty)
