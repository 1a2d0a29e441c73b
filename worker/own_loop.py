"""A site's own `train` and `evaluate`, run on its own model. What they do and return is checked here."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quorumsgd.compute.ballots import GUARDED, LOSS, MOST_SCORES, PLAIN
from quorumsgd.compute.evaluate import Marks
from quorumsgd.compute.learner import Learner, flat
from quorumsgd.data.fingerprint import digest_of
from quorumsgd.errors import InputError, QuorumError, RunError, cause, shown
from quorumsgd.messages import ROW, Tensors, is_plain_op
from quorumsgd.task import Result, State, Task
from quorumsgd.worker.examiner import FOLDS
from quorumsgd.worker.loop_state import LoopState

log = logging.getLogger("quorumsgd")

Function = Callable[..., Any]
ACCURACY = "accuracy"
LONGEST_NAME = 80
_USUAL_NAMES = {
    f"{prefix}{word}": name
    for prefix in ("", "test_", "val_", "valid_", "validation_", "eval_")
    for word, name in (("loss", LOSS), ("accuracy", ACCURACY), ("acc", ACCURACY))
}
_TRAIN_IN_PLACE = "Train the model that train is given, in place, with an optimizer that holds its parameters."
_SCORES = 'Return the loss, or a dict such as {"loss": 0.31, "accuracy": 0.92}.'


class Terms(NamedTuple):
    """What a site's loop must know of the job."""

    steps: int
    votes: bool
    keep_best: str | None


@dataclass
class OwnLoop:
    """It is an `Executor`, whose row is the model before `train` less the model after it."""

    learner: Learner
    train: Function
    evaluate: Function | None
    terms: Terms

    def __post_init__(self) -> None:
        if self.evaluate is None and self.terms.votes:
            raise InputError(
                "join has no evaluate, and with f above 0 each site scores two models and votes.\n"
                "Pass evaluate, or set rule to guarded in the job, which needs no vote."
            )
        if self.evaluate is None and self.terms.keep_best:
            raise InputError("join has no evaluate, and the job's keep_best goes by the sites' scores. Pass evaluate.")
        functions = list(filter(None, (self.train, self.evaluate)))
        self._state = LoopState(self.learner.model, functions) if self.terms.votes else None
        self._frozen = {name: (each._version, digest_of({name: each})) for name, each in self.learner.frozen().items()}
        self._parameters = list(map(id, self.learner.model.parameters()))
        self._idle_steps: set[int] | None = set()  # None once `train` has changed the model

    def run(self, task: Task, state: State) -> tuple[Result, State]:
        learner, name = self.learner, PLAIN if is_plain_op(task.op) else GUARDED
        number = {"round": task.step} if takes_round(self.train) else {}
        with self._state.training(name) if self._state else nullcontext():
            learner.load(task.tensors)
            start = flat(learner.parameters, learner.dtype).cpu()
            with _blaming(f"train failed in round {task.step}"):
                returned = self.train(learner.model, **number)
            self._check_model()
            row = start.sub_(flat(learner.parameters, learner.dtype).cpu())
            buffers = {key: tensor.cpu() for key, tensor in learner.buffers().items()}
        loss = _training_loss(returned, learner.model)
        self._check_progress(row, task.step)
        return Result({ROW: row, **buffers}, {"loss": loss}), state

    def marks(self, name: str, model: Tensors) -> Marks | None:
        """It leaves the model's mode and torch's generator as they were, so that scoring changes no training."""
        if self.evaluate is None:
            return None
        with self._state.of(name) if self._state else nullcontext():
            self.learner.load(model)
            with _evaluating(self.learner.model), torch.random.fork_rng([]), _blaming("evaluate failed"):
                returned = self.evaluate(self.learner.model)
        marks = _marks_in(returned)
        if self.terms.votes and not marks.whole.keys() & {LOSS, ACCURACY}:
            raise InputError(f"evaluate returned neither a loss nor an accuracy, by which the sites vote. {_SCORES}")
        if self.terms.keep_best and self.terms.keep_best not in marks.whole:
            raise InputError(f"keep_best is {self.terms.keep_best}, which evaluate has not returned. {_SCORES}")
        return marks

    def finish(self, name: str, model: Tensors) -> None:
        """Leave the chosen model, and the variables that have trained it."""
        if self._state is not None:
            self._state.bring_in(name)
        self.learner.load(model)

    def _check_model(self) -> None:
        if list(map(id, self.learner.model.parameters())) != self._parameters:
            raise InputError(f"train has replaced or added parameters of the model. {_TRAIN_IN_PLACE}")
        present = self.learner.model.state_dict() if self._frozen else {}
        for name, (version, digest) in self._frozen.items():
            if present[name]._version != version and digest_of({name: present[name]}) != digest:
                raise InputError(
                    f"train has changed {name}, which is frozen, so the change would never reach the other sites.\n"
                    "Leave it alone, or let it train in the job's model too."
                )

    def _check_progress(self, row: Tensor, step: int) -> None:
        """A first round may change nothing, since a warm-up may start from a rate of 0."""
        if self._idle_steps is None or row.any():
            self._idle_steps = None
            return
        if self._idle_steps - {step} or step == self.terms.steps:
            raise InputError(f"train has not changed the model, up to round {step}. {_TRAIN_IN_PLACE}")
        if not self._idle_steps:
            log.warning(f"train has not changed the model in round {step}.")
        self._idle_steps.add(step)


def takes_round(train: Function) -> bool:
    with suppress(ValueError):  # it has no signature
        return "round" in inspect.signature(train).parameters
    return False


@contextmanager
def _blaming(failure: str) -> Iterator[None]:
    """The error stays at the site, since its text may hold private data."""
    try:
        yield
    except QuorumError:
        raise
    except Exception as error:
        raise RunError(f"{failure} with {cause(error)}\nMend that and join again; the server waits.") from error


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _training_loss(returned: Any, model: nn.Module) -> float | None:
    if isinstance(returned, Mapping):
        returned = returned.get("loss", returned.get("train_loss", returned))
    if returned is None or returned is model:
        return None
    losses = _numbers(returned)
    if losses is None:
        raise InputError(f"train returned {_described(returned)}. Return its loss, or nothing. {_TRAIN_IN_PLACE}")
    return float(losses.mean())


def _marks_in(returned: Any) -> Marks:
    """A score with a number for each sample also gives its folds, and so its noise."""
    given = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not 0 < len(given) <= MOST_SCORES:
        raise InputError(f"evaluate returned {len(given)} scores. Return from 1 to {MOST_SCORES}.")
    scores: dict[str, Tensor] = {}
    for key, value in given.items():
        if not isinstance(key, str) or not key.isprintable() or not 0 < len(key) <= LONGEST_NAME:
            raise InputError(f"evaluate returned a score named {shown(key)}. Name each by a short line of text.")
        numbers = _numbers(value)
        if numbers is None:
            place = f" as {key}" if given is returned else ""
            raise InputError(f"evaluate returned {_described(value)}{place}. {_SCORES}")
        name = _USUAL_NAMES.get(key.lower(), key)
        if name in scores:
            raise InputError(f"evaluate returned {key} beside another name for that score. Remove one.")
        scores[name] = numbers
    whole = {name: float(numbers.mean()) for name, numbers in scores.items()}
    if whole.get(ACCURACY, 0) > 1:
        raise InputError(f"evaluate returned an accuracy of {whole[ACCURACY]:.4g}. Return a share, from 0 to 1.")
    judged = [numbers for name, numbers in scores.items() if name in (LOSS, ACCURACY)]
    count = min(FOLDS, max(map(len, judged), default=0))
    listed = {name: numbers for name, numbers in scores.items() if len(numbers) >= count > 1}
    folds = [{name: float(numbers[fold::count].mean()) for name, numbers in listed.items()} for fold in range(count)]
    return Marks(whole, folds if listed else [])


def _numbers(value: Any) -> Tensor | None:
    """Read one number, or one for each sample or batch. A tuple is more likely to hold different scores."""
    if isinstance(value, list):
        parts = list(map(_numbers, value))
        known = [part for part in parts if part is not None]
        return torch.cat(known) if parts and len(known) == len(parts) else None
    if isinstance(value, Tensor | np.ndarray | np.number | int | float) and not isinstance(value, bool):
        with suppress(TypeError, ValueError, RuntimeError):
            numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().squeeze()
            return numbers.reshape(-1) if numbers.numel() and numbers.ndim <= 1 else None
    return None


def _described(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "another model"
    if isinstance(value, Mapping):
        return f"a dict with the keys {shown(list(value))}"
    return f"a tensor of the shape {tuple(value.shape)}" if isinstance(value, Tensor) else shown(value)
