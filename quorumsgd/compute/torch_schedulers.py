"""One of torch's learning-rate schedulers as a schedule that can be asked about any step."""

import threading
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from quorumsgd.compute.optimizer import OptimizerFactory
from quorumsgd.errors import InputError, cause

CYCLED = ("momentum", "betas")


class Replay:
    """It steps the scheduler on an optimizer of its own, and remembers what that was set to."""

    def __init__(self, name: str, build: Callable[[torch.optim.Optimizer], Any], optimizer: OptimizerFactory) -> None:
        with torch.random.fork_rng([]):
            self._optimizer = optimizer(nn.Linear(1, 1, bias=False))
        self._name, self._group, self._lock = name, self._optimizer.param_groups[0], threading.Lock()
        self._initial = dict(self._group)
        self._scheduler = build(self._optimizer)
        if isinstance(self._scheduler, ReduceLROnPlateau) or not hasattr(self._scheduler, "step"):
            raise InputError(f"{name} must give a scheduler that goes by the step alone. Choose another.")
        self._optimizer.step()  # on no gradient, so that torch does not warn of the order
        self._rates = array("d", [self._group["lr"]])
        self._settings: dict[int, dict[str, Any]] = {0: self._changed()}

    def factor(self, done: int) -> float:
        self._reach(done)
        return float(self._rates[done] / (self._initial["lr"] or 1))

    def settings(self, done: int) -> dict[str, Any]:
        self._reach(done)
        return {key: self._initial[key] for key in CYCLED if key in self._initial} | self._settings.get(done, {})

    @property
    def cycles_momentum(self) -> bool:
        return any(self._settings.values())

    def _changed(self) -> dict[str, Any]:
        return {key: self._group[key] for key in CYCLED if self._group.get(key) != self._initial.get(key)}

    def _reach(self, done: int) -> None:
        with self._lock:
            while (step := len(self._rates)) <= done:
                try:
                    self._scheduler.step()
                except Exception as error:
                    raise InputError(
                        f"{self._name} fails after {step} steps with {cause(error)}. Mend its options."
                    ) from error
                self._rates.append(self._group["lr"])
                if changed := self._changed():
                    self._settings[step] = changed
