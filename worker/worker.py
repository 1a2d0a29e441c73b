"""Answers a server's requests. A repeated one gets the same reply, and one that fails changes nothing."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from quorumsgd.compute.rounding import Rounding
from quorumsgd.errors import Restartable, cause
from quorumsgd.hardware.devices import all_finite, move
from quorumsgd.hardware.gpus import first_line, is_fatal, use_device
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import EXPORT, FORGE, RESTORE, ROW, SAMPLES, Answer, Message, are_equal, error_reply, section
from quorumsgd.task import Executor, Spec, State, Task
from quorumsgd.worker.attacker import Attacker, AttackFailed
from quorumsgd.worker.server_vote import NoMajority, ServerVote
from quorumsgd.worker.stages import RowContext, RowStage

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
    tasks: dict[str, Task] = field(default_factory=dict)  # that they answer, for an audit or attack
    _lock: threading.Lock = field(default_factory=threading.Lock)  # a state is exported while the next is computed

    def remember(self, task: Task, answer: Answer, state: State) -> None:
        with self._lock:
            if task.step > self.step:
                self.step, self.state_before, self.answers = task.step, self.state, {}
            self.state, self.answers[task.op] = state, answer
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
    rank: int
    spec: Spec
    executor: Executor
    momentum: RowStage
    link: PlainLink
    device: torch.device
    threads: int
    is_stateless: bool
    attacker: Attacker | None = None
    vote: ServerVote | None = None  # only with several servers, and a state to protect
    reply_device: torch.device = torch.device("cpu")  # a server in this process takes replies on its own GPU
    rounding: Rounding = Rounding()
    errands: Mapping[str, Callable[[Message], Message]] = field(default_factory=dict)  # by op; they keep no state
    on_fatal: Callable[[Restartable], None] = _raise  # called when this process can answer no more
    samples: int | None = None  # that it trains on, if the server is to weigh it by them
    _memory: _Memory = field(default_factory=_Memory)

    @property
    def state(self) -> State:
        return self._memory.state

    def presence(self, server: int, present: bool) -> None:
        if self.vote is not None:
            self.vote.presence(server, present)

    def forget_answers(self) -> None:
        """Free them, once no server can ask for that step again."""
        self._memory.answers, self._memory.tasks = {}, {}

    def handle(self, server: int, request: Message) -> Answer:
        try:
            if request.op == EXPORT:
                return self._export(request)
            if self.vote is not None and request.op not in (FORGE, *self.errands):  # which change nothing
                request = self.vote.cast(server, request)
            with _COMPUTING:
                self._set_up_thread()
                if request.op in self.spec.forms:
                    return self._train(Task.asked_by(request, self.rank))
                return {RESTORE: self._restore, FORGE: self._forge, **self.errands}[request.op](request)
        except NoMajority as refusal:
            return error_reply(request, str(refusal))
        except AttackFailed as failed:
            return self._report(request, failed.error, in_attack=True)
        except Exception as error:
            return self._report(request, error)

    def _set_up_thread(self) -> None:
        """Each RPC thread has a thread count and a GPU of its own."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        use_device(self.device)

    def _train(self, task: Task) -> Answer:
        if task.step < self._memory.step:  # an audit of a peer, or the server has gone back without telling us
            self._memory = _Memory(state=self._memory.state if self.is_stateless else {})  # that state is an attack's
        if not self._is_repeated(task):
            self._memory.remember(task, *self._compute(task))
            if self.is_stateless or self.attacker:
                self._memory.tasks[task.op] = task
        return self._memory.answers[task.op]

    def _is_repeated(self, task: Task) -> bool:
        """An audit holds a reply to the very model that was sent, which a step that is made again may have changed."""
        if task.step > self._memory.step or task.op not in self._memory.answers:
            return False
        if not self.is_stateless:
            return True
        earlier = self._memory.tasks[task.op]
        is_alike = earlier.shard == task.shard and earlier.values == task.values
        return is_alike and are_equal(earlier.tensors, task.tensors)

    def _compute(self, task: Task) -> tuple[Answer, State]:
        """Return the answer, and the state to keep."""
        started, has_row = time.perf_counter(), bool(self.spec.forms[task.op].segments)
        with self.attacker.computing() if self.attacker else nullcontext():
            result, state = self.executor.run(task, self._memory.state)
        tensors = {name: move(tensor, self.reply_device) for name, tensor in result.tensors.items() if name != ROW}
        values = dict(result.values)
        is_finite = not has_row or values.pop("finite", None) or all_finite(result.tensors[ROW])
        if has_row:
            context = self._context(task)
            row, state = self.momentum(result.tensors[ROW], state, context)
            if self.attacker:
                row, state = self.attacker.forge(row, state, context)
            tensors[ROW] = self.link.encode_row(row, self.reply_device)
        values |= {"seconds": time.perf_counter() - started, "has_state": bool(state), **self.rounding.values}
        if self.samples is not None:
            values[SAMPLES] = self.samples
        if self._memory.is_afresh and state:
            values["afresh"] = True
        reply = Message(task.op, task.step, tensors, values)
        answer = self.attacker.deliver(reply, state) if self.attacker and has_row else reply
        return answer, state if is_finite else self._memory.state  # a NaN would stay in a momentum for good

    def _forge(self, request: Message) -> Message:
        """Replace the honest reply that this attacker has just given, now that it knows all workers' rows."""
        op = str(request.values["op"])
        if op not in self._memory.answers or request.step != self._memory.step:
            return error_reply(request, "it has no reply of that step to replace")
        rows = move(request.tensors["rows"], self.device).to(self.spec.dtype)
        if self.attacker is None:  # the server's config makes it an attacker, and its own does not
            row = rows[request.tensors["ranks"].tolist().index(self.rank)]
        else:
            context = self._context(self._memory.tasks[op])
            row, self._memory.state = self.attacker.forge_informed(rows, request, self._memory.state, context)
        return Message(FORGE, request.step, {ROW: self.link.encode_row(row, self.reply_device)})

    def _context(self, task: Task) -> RowContext:
        return RowContext(task, self.spec.forms[task.op], self._memory.state_before_step(task.step))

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
        elif is_fatal(error, self.device):
            advice = "It needs a new process."
            self.on_fatal(Restartable(f"worker {self.rank} has lost its GPU to {first_line(error)}\n{advice}"))
        if in_attack:
            return error_reply(request, cause(error), in_attack=True)
        return error_reply(request, f"it failed with {cause(error)}")
