import logging
import threading
import time
from dataclasses import dataclass, replace

import torch

from quorumsgd.attacks.base import Attack, Setting, State, View
from quorumsgd.config.schema import Config
from quorumsgd.devices import move
from quorumsgd.errors import cause
from quorumsgd.messages import EXPORT, FORGE, RESTORE, Answer, Message, error_reply, section
from quorumsgd.methods.base import Method, Site
from quorumsgd.worker.ballots import Ballots, NoMajority

log = logging.getLogger("quorumsgd")

_COMPUTING = threading.Lock()  # requests come on several threads, and workers in one process share a model


@dataclass
class Worker:
    """A repeated request gets the same reply, and a request that fails changes nothing."""

    config: Config
    rank: int
    method: Method
    site: Site
    attack: Attack
    setting: Setting
    ballots: Ballots | None = None  # only with several servers

    def __post_init__(self) -> None:
        self._start_from(0, {})

    def presence(self, server: int, present: bool) -> None:
        if self.ballots is not None:
            self.ballots.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        try:
            if self.ballots is not None and request.op not in (EXPORT, FORGE):  # those two change nothing
                request = self.ballots.vote(server, request)
            with _COMPUTING:
                if torch.get_num_threads() != self.config.threads:  # each RPC thread has its own count
                    torch.set_num_threads(self.config.threads)
                handlers = {EXPORT: self._export, RESTORE: self._restore, FORGE: self._forge}
                return handlers.get(request.op, self._train)(request)
        except NoMajority as refusal:
            return error_reply(request, str(refusal))
        except Exception as error:
            log.debug(f"worker {self.rank} failed", exc_info=True)
            return error_reply(request, f"it failed with {cause(error)}")

    def _start_from(self, step: int, state: State) -> None:
        self._step, self._state = step, state
        self._earlier: State | None = None  # the state before that step, which a checkpoint may still ask for
        self._answers: dict[str, Answer] = {}

    def _train(self, request: Message) -> Answer:
        if request.step < self._step:  # the server went back to a checkpoint while we could not hear it
            self._start_from(0, {})
        if request.step == self._step and request.op in self._answers:
            return self._answers[request.op]
        started, state = time.perf_counter(), dict(self._state)
        reply = self.method.handle(self.site, request)
        row = self._with_momentum(reply.tensors["row"], f"momentum.{request.op}", state)
        if not self.attack.knows_honest:
            row = self.attack.forge(View(self.setting, self.rank, request.step, row))
        tensors = {**reply.tensors, "row": self._for_wire(row)}
        values = {**reply.values, "seconds": time.perf_counter() - started}
        if request.step > 1 and not self._step and state:
            values["afresh"] = True
        answer = self.attack.deliver(replace(reply, tensors=tensors, values=values), state, self.setting)
        if request.step > self._step:
            self._step, self._earlier, self._answers = request.step, self._state, {}
        self._state, self._answers[request.op] = state, answer
        return answer

    def _with_momentum(self, row: torch.Tensor, key: str, state: State) -> torch.Tensor:
        if beta := self.config.worker_momentum:
            row.mul_(1 - beta)
            state[key] = row.add_(state[key].to(row.device), alpha=beta) if key in state else row
        return row

    def _for_wire(self, row: torch.Tensor) -> torch.Tensor:
        return move(row.bfloat16() if self.config.wire == "bfloat16" else row, "cpu")

    def _forge(self, request: Message) -> Message:
        """Replace the honest reply that this attacker has just given, now that it knows the honest workers' rows."""
        own, learner = self._answers.get(str(request.values["op"])), self.site.learner
        if not isinstance(own, Message) or request.step != self._step:
            return error_reply(request, "it has no reply of that step to replace")
        gradient, honest = (
            rows.to(learner.device, learner.dtype) for rows in (own.tensors["row"], request.tensors["honest"])
        )
        view = View(self.setting, self.rank, request.step, gradient, honest, section("rule", request.tensors))
        return Message(FORGE, request.step, {"row": self._for_wire(self.attack.forge(view))})

    def _export(self, request: Message) -> Message:
        state = self._state if request.step >= self._step else self._earlier if request.step == self._step - 1 else None
        if state is None:
            return error_reply(request, f"it is at step {self._step}, and no longer has its state of {request.step}")
        return Message(EXPORT, request.step, {name: tensor.cpu() for name, tensor in state.items()})

    def _restore(self, request: Message) -> Message:
        self._start_from(request.step, dict(request.tensors))
        return Message(RESTORE, request.step)
