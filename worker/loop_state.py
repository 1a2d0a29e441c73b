"""Under a vote, a site's own loop trains two models. Each has its own copy of all that the loop keeps between rounds.

The user's optimizer is bound to the user's one model, so the copies take turns in the user's own variables. The guarded
model's are at home there, and the plain model's come in only for its calls.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from quorumsgd.compute.ballots import GUARDED, PLAIN
from quorumsgd.errors import InputError
from quorumsgd.worker.variables import Search, Variable

MOST_ROUNDS_ALONE = 3  # of the guarded model, after which the plain one has stopped and its batches must not pile up

_TURN = threading.RLock()  # sites on several threads of one process may share variables


class LoopState:
    def __init__(self, model: nn.Module, functions: Sequence[Callable[..., Any]]) -> None:
        self._model, self._functions = model, functions
        self._aside: list[tuple[Variable, Any]] = []
        self._search: Search | None = None
        self._rounds_alone = 0
        self._stepped_for = WeakKeyDictionary[Optimizer, str]()
        self._copy()

    @contextmanager
    def training(self, name: str) -> Iterator[None]:
        self._rounds_alone = self._rounds_alone + 1 if name == GUARDED else 0
        if self._rounds_alone > MOST_ROUNDS_ALONE:
            self._aside, self._search = [], None
        elif self._search is None:  # a resume has gone back to before it stopped
            self._copy()
        watch = partial(self._check_optimizer, name, threading.get_ident())
        with self.of(name), register_optimizer_step_pre_hook(watch):
            self._model.zero_grad()
            yield

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        with _TURN:
            self.bring_in(name)
            try:
                yield
            finally:
                self.bring_in(name)  # and so put it back

    def bring_in(self, name: str) -> None:
        with _TURN:
            for place, (variable, value) in enumerate(self._aside if name == PLAIN else ()):
                self._aside[place] = variable, variable.read()
                variable.write(value)

    def _copy(self) -> None:
        with _TURN:
            self._search = Search(self._model, self._functions)
            self._aside = self._search.second_values()

    def _check_optimizer(self, name: str, thread: int, optimizer: Optimizer, *_: object) -> None:
        if thread != threading.get_ident() or self._search is None or self._search.has_reached(optimizer):
            return
        if self._stepped_for.setdefault(optimizer, name) != name:
            raise InputError(
                f"train uses one {type(optimizer).__name__} for both models of the vote, and it lies inside a "
                "library's object, where join cannot give each model its own state.\n"
                "Name it in train, or make it anew in each call, or set rule to guarded, which trains one model."
            )
