"""Answers a server's requests. A repeated one gets the same reply, and one that fails changes nothing."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from quorumsgd.errors import Restartable, cause
from quorumsgd.hardware.devices import all_finite, move
from quorumsgd.hardware.gpus import first_line, is_fatal, use_device
from quorumsgd.messages import EXPORT, FORGE, RESTORE, ROW, Answer, Message, are_equal, error_reply, section
from quorumsgd.methods.base import Method, Site, State
from quorumsgd.worker.attacker import Attacker, AttackFailed
from quorumsgd.worker.server_vote import NoMajority, ServerVote
from quorumsgd.worker.stages import RowContext, RowStage, ToWire, momentum_of

log = logging.getLogger("quorumsgd")

_COMPUTING = threading.Lock()  # requests come on several threads, and workers in one process share a model


@dataclass
class _Memory:
    """All that a worker keeps between requests."""

    step: int = 0
    state: State = field(default_factory=dict)
    is_afresh: bool = True  # the job may once have had a state for this rank, and it has none yet
    state_before: State | None = None  # the one before this step, which a checkpoint may still ask for
    answers: dict[str, Answer] = field(default_factory=dict)  # of this step, by op
    requests: dict[str, Message] = field(default_factory=dict)  # that they answer, for an audit or attack
    _lock: threading.Lock = field(default_factory=threading.Lock)  # a state is exported while the next is computed

    def remember(self, request: Message, answer: Answer, state: State) -> None:
        with self._lock:
            if request.step > self.step:
                self.step, self.state_before, self.answers = request.step, self.state, {}
            self.state, self.answers[request.op] = state, answer
        self.is_afresh = self.is_afresh and not state

    def state_before_step(self, step: int) -> State:
        return self.state if step > self.step or self.state_before is None else self.state_before

    def state_after(self, step: int) -> State | None:
        with self._lock:
            if step >= self.step:
                return self.state
            return self.state_before if step == self.step - 1 else None


def _raise(error: Restartable) -> None:
    raise error


@dataclass
class Worker:
    method: Method
    site: Site
    attacker: Attacker | None = None
    vote: ServerVote | None = None  # only with several servers, and no audit
    reply_device: torch.device = torch.device("cpu")  # a server in this process takes replies on its own GPU
    on_fatal: Callable[[Restartable], None] = _raise  # called when this process can answer no more
    shared_momentum: RowStage | None = None  # of a batched simulation

    def __post_init__(self) -> None:
        self.rank, self._config = self.site.rank, self.site.job.config
        self._forms, self._memory = self.method.forms(self.site.job), _Memory()
        self._to_wire = ToWire(self._config.wire == "bfloat16", self.reply_device)
        attack = [self.attacker.forge] if self.attacker else []
        self._stages: list[RowStage] = [self.shared_momentum or momentum_of(self._config), *attack, self._to_wire]

    @property
    def state(self) -> State:
        return self._memory.state

    def presence(self, server: int, present: bool) -> None:
        if self.vote is not None:
            self.vote.presence(server, present)

    def forget_answers(self) -> None:
        """Free them, once no server can ask for that step again."""
        self._memory.answers, self._memory.requests = {}, {}

    def handle(self, server: int, request: Message) -> Answer:
        try:
            if request.op == EXPORT:
                return self._export(request)
            if self.vote is not None and request.op != FORGE:  # which changes nothing
                request = self.vote.cast(server, request)
            with _COMPUTING:
                self._set_up_thread()
                if request.op in self._forms:
                    return self._train(request)
                return {RESTORE: self._restore, FORGE: self._forge}[request.op](request)
        except NoMajority as refusal:
            return error_reply(request, str(refusal))
        except AttackFailed as failed:
            return self._report(request, failed.error, in_attack=True)
        except Exception as error:
            return self._report(request, error)

    def _set_up_thread(self) -> None:
        """Each RPC thread has a thread count and a GPU of its own."""
        if torch.get_num_threads() != self._config.threads:
            torch.set_num_threads(self._config.threads)
        use_device(self.site.learner.device)

    def _train(self, request: Message) -> Answer:
        if request.step < self._memory.step:  # the server went back to a checkpoint while we could not hear it
            self._memory = _Memory()
        if not self._is_repeated(request):
            self._memory.remember(request, *self._compute(request))
            if self._config.audit or self.attacker:
                self._memory.requests[request.op] = request
        return self._memory.answers[request.op]

    def _is_repeated(self, request: Message) -> bool:
        """An audit holds a reply to the very model that was sent, which a step that is made again may have changed."""
        if request.step > self._memory.step or request.op not in self._memory.answers:
            return False
        if not self._config.audit:
            return True
        earlier = self._memory.requests[request.op]
        return earlier.values == request.values and are_equal(earlier.tensors, request.tensors)

    def _compute(self, request: Message) -> tuple[Answer, State]:
        """Return the answer, and the state to keep."""
        started, form, state = time.perf_counter(), self._forms[request.op], dict(self._memory.state)
        with self.attacker.computing() if self.attacker else nullcontext():
            computed = self.method.handle(self.site.at(request.step), request, state)
        tensors = {name: move(tensor, self.reply_device) for name, tensor in computed.tensors.items() if name != ROW}
        values = dict(computed.values)
        is_finite = not form.segments or values.pop("finite", None) or all_finite(computed.tensors[ROW])
        if form.segments:
            row, context = computed.tensors[ROW], self._context(request)
            for stage in self._stages:
                row, state = stage(row, state, context)
            tensors[ROW] = row
        values |= {"seconds": time.perf_counter() - started, "has_state": bool(state)}
        if self._memory.is_afresh and state:
            values["afresh"] = True
        reply = Message(request.op, request.step, tensors, values)
        answer = self.attacker.deliver(reply, state) if self.attacker and form.segments else reply
        return answer, state if is_finite else self._memory.state  # a NaN would stay in a momentum for good

    def _forge(self, request: Message) -> Message:
        """Replace the honest reply that this attacker has just given, now that it knows all workers' rows."""
        op, learner = str(request.values["op"]), self.site.learner
        if op not in self._memory.answers or request.step != self._memory.step:
            return error_reply(request, "it has no reply of that step to replace")
        rows = move(request.tensors["rows"], learner.device).to(learner.dtype)
        context = self._context(self._memory.requests.get(op) or Message(op, request.step))
        if self.attacker is None:  # the server's config makes it an attacker, and its own does not
            row = rows[request.tensors["ranks"].tolist().index(self.rank)]
        else:
            row, self._memory.state = self.attacker.forge_informed(rows, request, self._memory.state, context)
        return Message(FORGE, request.step, {ROW: self._to_wire(row, {}, context)[0]})

    def _context(self, request: Message) -> RowContext:
        return RowContext(request, self._forms[request.op], self._memory.state_before_step(request.step))

    def _export(self, request: Message) -> Message:
        if (state := self._memory.state_after(request.step)) is None:
            return error_reply(request, f"it is at step {self._memory.step}, and has no state of {request.step}")
        return Message(EXPORT, request.step, {name: tensor.cpu() for name, tensor in state.items()})

    def _restore(self, request: Message) -> Message:
        """A request without any tensor says that the checkpoint has nothing of this worker."""
        is_lost = request.step > 0 and not request.tensors
        self._memory = _Memory(request.step, section("state", request.tensors), is_afresh=is_lost)
        return Message(RESTORE, request.step)

    def _report(self, request: Message, error: BaseException, in_attack: bool = False) -> Message:
        log.debug(f"worker {self.rank} failed", exc_info=error)
        if isinstance(error, Restartable):
            self.on_fatal(error)
        elif is_fatal(error, self.site.learner.device):
            advice = "It needs a new process."
            self.on_fatal(Restartable(f"worker {self.rank} has lost its GPU to {first_line(error)}\n{advice}"))
        if in_attack:
            return error_reply(request, cause(error), in_attack=True)
        return error_reply(request, f"it failed with {cause(error)}")
