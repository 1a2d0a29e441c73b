"""Agreement among several servers: on the step to start from, on the model, and on the state of one that lags."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.copies import merge_copies
from quorumsgd.config.plugin import Plugin
from quorumsgd.messages import Message, Tensors, copy_held_by, section
from quorumsgd.ps.replicas.history import agreed_records
from quorumsgd.ps.replicas.published_states import LEVEL, MODEL, STATE, STATUS, Progress, PublishedStates, model_of
from quorumsgd.ps.stalls import NoQuorum
from quorumsgd.ps.state import ServerState
from quorumsgd.ps.waiting import RETRY_SECONDS
from quorumsgd.record.callbacks import Record
from quorumsgd.transport.base import Joined, Left, StopRequest
from quorumsgd.transport.caller import Caller

log = logging.getLogger("quorumsgd")

POLL_SECONDS = 0.1
DEADLINES_WITHOUT_HOLDING = 10  # for a server that was waited for in vain


@dataclass
class Behind(Exception):
    """The other servers have gone on."""

    state: Tensors
    records: list[dict[str, Any]]  # of the steps that this server has missed
    are_under_way: bool  # otherwise they have only just resumed, and are yet to set the workers back


@dataclass
class Ahead(Exception):
    """The servers have resumed from different steps, and this one must go back to an earlier checkpoint."""

    step: int


@dataclass(frozen=True)
class ReplicaOptions:
    steps: int
    servers: int
    f_servers: int
    copies_needed: int
    agree_every: int
    deadline: float
    patience: float
    audit: object


@dataclass
class Replicas:
    options: ReplicaOptions
    rank: int
    caller: Caller  # to the other servers
    published: PublishedStates
    state: ServerState
    model_rule: Chain
    serve: Callable[[Tensors, int], Tensors]  # only a Byzantine server alters anything
    stop: StopRequest

    def __post_init__(self) -> None:
        self._started = self.published.clock.now()
        self._not_held_until: dict[int, float] = {}

    def publish(self, progress: Progress) -> Tensors:
        state = self.state.state_dict()
        self.published.publish(progress, self.serve(state, progress.step))
        return state

    def await_common_start(self) -> None:
        """Return once enough servers stand at this one's step, or raise Behind or Ahead."""
        options, step, started = self.options, self._progress.step, self.published.clock.now()
        while True:
            others = self._realign()
            level = {self.rank} | {rank for rank, progress in others.items() if progress.step == step}
            if step == options.steps:  # nothing is left to do, but another server may need this one's state
                is_ready = len(level) == options.servers or self._all_have_had_time()
            else:
                level |= self._set_out_early(others, step)
                is_ready = len(level) >= options.copies_needed and self._progress.is_settled
            if is_ready:
                return
            self.stop.check()
            if self.published.clock.now() - started > options.patience:
                raise self._no_quorum(step + 1, level)
            self.published.pause(POLL_SECONDS)

    def check_in_step(self, *_: object) -> None:
        """Raise Behind or Ahead if that is why this server is getting nowhere."""
        self._realign()

    def finish_step(self, record: Record) -> dict[str, float]:
        """Publish the step, and take over the servers' common model if it is time to. Return what to record of that."""
        step = record["step"]
        self.published.history.recorded(record)
        own = self.publish(Progress(step))
        self._hold_for_those_catching_up(step)
        if step % self.options.agree_every and step < self.options.steps:
            return {}
        common = self._agree(step, model_of(own))
        self.state.learner.load(common)
        return {"drift": float((common["parameters"] - own["parameters"]).norm())}

    @property
    def _progress(self) -> Progress:
        assert self.published.progress is not None
        return self.published.progress

    def _set_out_early(self, others: dict[int, Progress], step: int) -> set[int]:
        """Audited workers hold no vote, so a server may have gone on to the next merge, to wait there for this one."""
        next_merge = step - step % self.options.agree_every + self.options.agree_every
        early = {rank for rank, each in others.items() if each.is_under_way and step < each.step <= next_merge}
        return early if self.options.audit else set()

    def _agree(self, step: int, own: Tensors) -> Tensors:
        needed, started = self.options.copies_needed, self.caller.now()
        while len(copies := {self.rank: own} | self._fetch(Message(MODEL, step), needed - 1)) < needed:
            self._raise_if_behind(self._progress_of_others(), recorded=step - 1)
            self.stop.check()
            if self.caller.now() - started > self.options.patience or not self.caller.wait(RETRY_SECONDS):
                raise self._no_quorum(step, copies)
        return merge_copies([copies[rank] for rank in sorted(copies)], self.model_rule, self.options.f_servers)

    def _hold_for_those_catching_up(self, step: int) -> None:
        """Fetching a state can take longer than making a step, so a server that lags could otherwise never arrive."""
        asked = self.published.take_those_catching_up()
        if held := {rank for rank in asked if self._not_held_until.get(rank, 0) <= self.caller.now()}:
            replies = self._ask(Message(LEVEL, step), len(held), held)
            for rank in held - {rank for rank, reply in replies.items() if reply.step >= step}:
                self._not_held_until[rank] = self.caller.now() + DEADLINES_WITHOUT_HOLDING * self.options.deadline

    def _realign(self) -> dict[int, Progress]:
        others, own = self._progress_of_others(), self._progress
        self._raise_if_behind(others, recorded=own.step)
        if not own.is_under_way and (len(others) == self.options.servers - 1 or self._all_have_had_time()):
            if (common := self._common_step([own, *others.values()])) in own.earlier:
                raise Ahead(common)
            self.published.progress = own._replace(is_settled=True)
        return others

    def _common_step(self, reports: Sequence[Progress]) -> int:
        """Return the newest step that enough servers can start from, or else that enough can pass on to the rest."""
        holders = Counter(step for each in reports for step in {each.step, *each.earlier})
        for least in (self.options.copies_needed, self.options.f_servers + 1):
            if steps := [step for step, count in holders.items() if count >= least]:
                return max(steps)
        return self._progress.step

    def _all_have_had_time(self) -> bool:
        return self.published.clock.now() - self._started > self.options.deadline

    def _raise_if_behind(self, others: dict[int, Progress], recorded: int) -> None:
        """Take the highest step that some honest server has reached and will not go back from."""
        faulty, own = self.options.f_servers, self._progress
        steps = sorted((each.step for each in others.values() if each.is_settled), reverse=True)
        if len(steps) <= faulty or not own.step < (step := steps[faulty]) <= self.options.steps:
            return
        copies = list(self._fetch(Message(STATE, step, values={"after": recorded}), 2 * faulty + 1).values())
        if (state := self._trusted([section("state", copy) for copy in copies])) is not None:
            records = agreed_records([section("history", copy) for copy in copies], recorded, step, faulty)
            raise Behind(state, records, sum(each.is_under_way for each in others.values()) > faulty)

    def _trusted(self, copies: Sequence[Tensors]) -> Tensors | None:
        """Return a state in which each number lies between honest servers' numbers, if these copies give one."""
        faulty = self.options.f_servers
        if len(copies) <= faulty:
            return None
        if (state := copy_held_by(copies, faulty + 1)) is not None:
            return state
        if (lacking := 2 * faulty + 1 - len(copies)) > 0:
            # The faulty may be silent while the others cannot go on without this one. Its own old state is honest too.
            if self.options.servers <= 3 * faulty or (layout := _layout_held_by(copies, faulty + 1)) is None:
                return None
            log.warning(
                f"only {len(copies)} servers gave their state, and they differ, so this one's joins the median."
            )
            copies = [*copies, *[_in_layout(self.state.state_dict(), layout)] * lacking]
        return merge_copies(copies, Chain.build([Plugin("median")], faulty), faulty)

    def _progress_of_others(self) -> dict[int, Progress]:
        replies = self._ask(Message(STATUS, 0), 2 * self.options.f_servers + 1)
        return {rank: Progress.told_by(reply) for rank, reply in replies.items()}

    def _fetch(self, request: Message, wanted: int) -> dict[int, Tensors]:
        replies = self._ask(request, wanted)
        return {rank: reply.tensors for rank, reply in sorted(replies.items()) if reply.step == request.step}

    def _ask(self, request: Message, wanted: int, ranks: Collection[int] | None = None) -> dict[int, Message]:
        replies: dict[int, Message] = {}
        requests = dict.fromkeys(sorted(self.caller.connected() if ranks is None else ranks), request)
        for rank, outcome in self.caller.ask(requests, lambda: len(replies) >= wanted):
            if isinstance(outcome, Message) and outcome.op == request.op:
                replies[rank] = outcome
        self.caller.take_timings()
        is_last_step = request.step >= self.options.steps  # after which they leave in any order
        for change in self.caller.take_changes():
            if not isinstance(change, Joined) and not is_last_step:
                log.warning(f"server {change.peer} was {'lost: ' if isinstance(change, Left) else ''}{change.detail}.")
        return replies

    def _no_quorum(self, step: int, present: Collection[int]) -> NoQuorum:
        missing = ", ".join(str(rank) for rank in range(self.options.servers) if rank not in present)
        return NoQuorum(
            f"no quorum of servers at step {step}: {self.options.copies_needed} are needed, and servers {missing} are "
            "absent or at another step.\nStart them all, with --resume. If they only need longer, raise patience."
        )


def _layout_held_by(copies: Sequence[Tensors], holders: int) -> Tensors | None:
    layouts = [{name: (tensor.shape, tensor.dtype) for name, tensor in copy.items()} for copy in copies]
    return next((copy for copy, layout in zip(copies, layouts, strict=True) if layouts.count(layout) >= holders), None)


def _in_layout(state: Tensors, layout: Tensors) -> Tensors:
    """An early state lacks what an optimizer or a rule makes in its first step, and zeros stand in for that."""
    fitting = {name: own for name, own in state.items() if name in layout and own.shape == layout[name].shape}
    return {name: fitting[name] if name in fitting else torch.zeros_like(like) for name, like in layout.items()}
