"""The server's side of a round: ask until there is a quorum, apply the rule, and update the model."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.aggregators.kernels.threads import kernel_threads
from quorumsgd.config.schema import Config
from quorumsgd.errors import RunError
from quorumsgd.messages import Failure, Message, Tensors
from quorumsgd.methods.base import Replies
from quorumsgd.methods.learner import Learner
from quorumsgd.optim.optimizer import FlatOptimizer
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.suspicion import evidence
from quorumsgd.ps.validation import Forms, check_reply
from quorumsgd.streams import derive_seed
from quorumsgd.transport.base import StopRequest, Transport

log = logging.getLogger("quorumsgd")

RETRY_SECONDS = 0.5
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class NoQuorum(RunError):
    """Too few valid replies came, for too long."""


@dataclass
class Rounds:
    """The `RoundContext` of a training method. It never learns who is Byzantine."""

    config: Config
    learner: Learner
    optimizer: FlatOptimizer
    chain: Chain
    transport: Transport
    roster: Roster
    stop: StopRequest
    root_gradient: Callable[[int], Tensor | None] = lambda step: None
    served: Callable[[Tensors, int], Tensors] = lambda tensors, step: tensors  # a Byzantine server alters them
    before_attempt: Callable[[], None] = lambda: None
    after_failure: Callable[[Gathered], None] = lambda gathered: None  # may raise, to stop trying
    rule_state: Tensors = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._costs: dict[str, float] = defaultdict(int)
        self._matrices: dict[tuple[str, str], Tensor] = {}
        self._lowered_f: int | None = None
        self._wire = torch.bfloat16 if self.config.wire == "bfloat16" else self.learner.dtype

    def await_workers(self, step: int) -> None:
        """Wait for all workers, or for one deadline more once there is a quorum and nobody new has come."""
        started = last_join = time.monotonic()
        count = 0
        while len(connected := self.transport.connected()) < self.config.workers:
            self.roster.note_changes(step, self.transport.changes())
            self.stop.check()
            now = time.monotonic()
            count, last_join = max(count, len(connected)), now if len(connected) > count else last_join
            absent = {
                rank: Failure("lost", "not connected") for rank in range(self.config.workers) if rank not in connected
            }
            if len(connected) >= self._quorum:
                if now - last_join > self.config.deadline or absent.keys() <= self.roster.refusals.keys():
                    log.warning(f"starting without {_workers(list(absent))}, who may join later.")
                    return
            elif now - started > self.config.patience:
                raise self._no_quorum(step, len(connected), absent)
            self.transport.wait(0.1)

    def ask(self, op: str, step: int, payload: Tensors, beside_row: Mapping[str, int]) -> Gathered:
        tensors = dict(self.served(payload, step))
        tensors["parameters"] = tensors["parameters"].to(self._wire)
        forms = {"row": (self.learner.size, self._wire)} | {
            name: (length, self.learner.dtype) for name, length in beside_row.items()
        }
        request, started = Message(op, step, tensors), time.perf_counter()
        while True:
            self.before_attempt()
            gathered = self._attempt(request, forms)
            if self._has_quorum(gathered, step):
                break
            self.after_failure(gathered)
            self.stop.check()
            if time.perf_counter() - started > self.config.patience or not self.transport.wait(RETRY_SECONDS):
                raise self._no_quorum(step, len(gathered.values), gathered.failures)
        if self.stop.requested and self.roster.answering - gathered.values.keys():
            self.stop.check()  # the signal may have reached workers too, and the run must not differ for it
        self.roster.count(step, gathered)
        waited = time.perf_counter() - started
        compute = min(max(gathered.median("seconds"), 0), waited)
        self._costs["compute_seconds"] += compute
        self._costs["transfer_seconds"] += waited - compute
        return gathered

    def aggregate(self, replies: Replies, step: int) -> Tensor:
        assert isinstance(replies, Gathered)
        with self._timed("rule_seconds"), kernel_threads(CORES):
            context = Context(derive_seed(self.config.seed, "rule", 0, step), self.rule_state, self.root_gradient(step))
            result = self.chain(replies.matrices["row"], replies.f, context, replies.ranks, checked=True)
            self.rule_state = result.state
            self.roster.judge(evidence(replies, result))
        return result.vector

    def update(self, vector: Tensor, step: int) -> None:
        with self._timed("update_seconds"):
            self.optimizer.apply(vector, step)

    def take_costs(self) -> dict[str, float]:
        """Return the seconds and bytes spent since the last call."""
        costs, self._costs = self._costs, defaultdict(int)
        return {name: round(cost, 6) for name, cost in costs.items()}

    @property
    def _quorum(self) -> int:
        assert self.config.quorum is not None
        return self.config.quorum

    def _attempt(self, request: Message, forms: Forms) -> Gathered:
        gathered = Gathered({name: self._matrix(request.op, name, length) for name, (length, _) in forms.items()})
        requests = dict.fromkeys(range(self.config.workers), request)
        self._costs["bytes_sent"] += request.nbytes * len(self.transport.connected())
        for rank, outcome in self.transport.ask(requests, lambda: len(gathered.values) >= self._quorum):
            if isinstance(outcome, Failure):
                gathered.failures[rank] = outcome
            elif failure := check_reply(outcome, request, forms):
                gathered.failures[rank] = failure
            else:
                gathered.accept(rank, outcome)
                self._costs["bytes_received"] += outcome.nbytes
        self.roster.note_changes(request.step, self.transport.changes())
        self.roster.note_attempt(request.step, gathered)
        return gathered

    def _has_quorum(self, gathered: Gathered, step: int) -> bool:
        tolerance = gathered.tolerance(self.chain, self.config.f) if len(gathered.values) >= self._quorum else None
        if tolerance is None:
            return False
        wanted, gathered.f = tolerance
        lowered = gathered.f if gathered.f < wanted else None
        if lowered is not None and lowered != self._lowered_f:
            log.warning(
                f"from step {step}, {len(gathered.values)} replies are too few for {self.chain.name} with f={wanted}, "
                f"so it runs with f={lowered} until more come."
            )
        self._lowered_f = lowered
        return True

    def _matrix(self, op: str, name: str, length: int) -> Tensor:
        if (op, name) not in self._matrices:
            shape, dtype, device = (self.config.workers, length), self.learner.dtype, self.learner.device
            on_cpu = device.type == "cpu"
            self._matrices[op, name] = (
                padded_matrix(*shape, dtype) if on_cpu else torch.empty(shape, dtype=dtype, device=device)
            )
        return self._matrices[op, name]

    def _no_quorum(self, step: int, count: int, failures: Mapping[int, Failure]) -> NoQuorum:
        by_reason: dict[str, list[int]] = {}
        for rank, failure in sorted(failures.items()):
            reason = self.transport.absence(rank) if failure.kind == "lost" else failure.detail
            by_reason.setdefault(self.roster.refusals.get(rank, reason), []).append(rank)
        needs = f"quorum is {self._quorum}" if count < self._quorum else f"rule {self.chain.name} needs more"
        return NoQuorum(
            f"no quorum at step {step}: {count} of {self.config.workers} workers gave a valid reply, and {needs}.\n"
            + "".join(f"  {_workers(ranks)}: {reason}\n" for reason, ranks in by_reason.items())
            + "Mend or start the missing workers, or lower quorum, then add --resume."
        )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._costs[name] += time.perf_counter() - started


def _workers(ranks: list[int]) -> str:
    return f"worker{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
