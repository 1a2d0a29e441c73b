"""Builds the loss, and finds its task from what it does. Autograd is not used, since this process may have to fork."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from quorumsgd.errors import InputError
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.streams import user_stream

Task = Literal["classification", "regression", "binary logits", "binary probabilities", "own", "unclear"]
Function = Callable[[Any, Any], Tensor]
ROWS = 7
WIDTHS = [5, *(width for width in range(2, 257) if width not in (5, ROWS))]  # class weights fit only one


class Loss(NamedTuple):
    function: Function
    task: Task
    takes_a_column: bool = False  # whether a single target must have the shape of the single output
    is_torchs: bool = False  # or a built-in one: it takes only tensors, with any classes on axis 1
    ignored: tuple[int, ...] = ()
    needs_log_probabilities: bool = False
    class_weights: tuple[float, ...] = ()

    @property
    def is_elementwise(self) -> bool:
        return self.task == "regression" or self.task.startswith("binary")


def build_loss(chosen: ChosenPlugin) -> Loss:
    function, entry = _function(chosen), chosen.entry
    ignored = chosen.arguments.get("ignore_index", getattr(function, "ignore_index", None))
    ignored = (ignored,) if isinstance(ignored, int) and ignored >= 0 else ()
    task = entry.traits.get("task")
    if task:
        needs_log = bool(entry.traits.get("needs_log_probabilities"))
        return Loss(function, task, False, True, ignored, needs_log, tuple(chosen.arguments.get("weight") or ()))
    maker = function if isinstance(function, nn.Module) else entry.factory
    with user_stream(0):  # on a copy, since a loss may keep state
        task, takes_a_column = _task_of(copy.deepcopy(function) if isinstance(function, nn.Module) else function)
    loss = Loss(function, task, takes_a_column, getattr(maker, "__module__", "").startswith("torch.nn."), ignored)
    if isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) and function.weight is not None:
        return loss._replace(class_weights=tuple(function.weight.tolist()))
    return loss


def value_of(loss: Function, outputs: Any, targets: Any) -> float:
    """Return NaN if the loss does not take these."""
    with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        value = float(loss(outputs, targets))
        return value if math.isfinite(value) else math.nan
    return math.nan


def confident(labels: Tensor, classes: int) -> Tensor:
    """Return scores for these labels, with the classes last. They pass for logits and for probabilities."""
    return torch.full((*labels.shape, classes), 0.1 / classes).scatter_(-1, labels.unsqueeze(-1), 0.9)


def _function(chosen: ChosenPlugin) -> Function:
    """A loss is a function of the outputs and the targets, or else something that builds one, such as a torch class."""
    if chosen.takes_outputs:
        return chosen.on_outputs
    built = chosen()
    if not callable(built):
        raise InputError(f"loss {chosen.entry.name} gave no function. Name its first parameters outputs and targets.")
    return copy.deepcopy(built) if isinstance(built, nn.Module) else built


def _task_of(loss: Function) -> tuple[Task, bool]:
    for width in WIDTHS:
        labels = torch.arange(ROWS) % width
        right, wrong = (value_of(loss, confident(each % width, width), labels) for each in (labels, labels + 1))
        if not math.isnan(right):
            if right < wrong and not _takes_fractions(loss, (ROWS, width), (ROWS,)):
                return "classification", False
            break
    shapes = [((ROWS, 1), (ROWS,)), *(((ROWS, width),) * 2 for width in range(1, 65)), ((ROWS, 2), (ROWS,))]
    for of_outputs, of_targets in shapes:
        if _pairs_rows(loss, of_outputs, of_targets) and (task := _elementwise_task(loss, of_outputs, of_targets)):
            return task, of_targets == (ROWS, 1)
    return "unclear", False


def _pairs_rows(loss: Function, of_outputs: tuple[int, ...], of_targets: tuple[int, ...]) -> bool:
    """A loss that broadcasts holds each output against every target, so their order is nothing to it."""
    outputs = torch.linspace(0.1, 0.9, math.prod(of_outputs)).view(of_outputs)
    targets = torch.linspace(0, 1, math.prod(of_targets)).round().view(of_targets)
    return abs(value_of(loss, outputs, targets) - value_of(loss, outputs, targets.flip(0))) > 1e-4


def _elementwise_task(loss: Function, of_outputs: tuple[int, ...], of_targets: tuple[int, ...]) -> Task | None:
    def at(output: float, target: float) -> float:
        return value_of(loss, torch.full(of_outputs, float(output)), torch.full(of_targets, float(target)))

    if at(6, 1) <= at(1.5, 1) < at(-1, 1) and at(-6, 0) <= at(-1.5, 0) < at(1, 0):
        return "binary logits"
    if math.isnan(at(6, 0)) and at(0.99, 1) < at(0.6, 1) and at(0.01, 0) < at(0.4, 0):
        return "binary probabilities"
    follows_targets = at(0.5, 0.5) + at(3, 3) < at(0.5, 3) + at(3, 0.5) - 1e-3  # unlike a softmax with soft labels
    return "regression" if follows_targets and _takes_fractions(loss, of_outputs, of_targets) else None


def _takes_fractions(loss: Function, of_outputs: tuple[int, ...], of_targets: tuple[int, ...]) -> bool:
    one, other = (value_of(loss, torch.full(of_outputs, 0.5), torch.full(of_targets, each)) for each in (1.25, 1.5))
    return abs(one - other) > 0
