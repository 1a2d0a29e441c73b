"""Metrics: scores besides the loss and the accuracy. Each evaluation gets new meters."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from quorumsgd.compute.calling import predictions_of
from quorumsgd.compute.evaluate import Judged, Meter
from quorumsgd.compute.scoring import Binary, Classes, Scoring
from quorumsgd.data.samples import IGNORED
from quorumsgd.errors import InputError, needs_extra
from quorumsgd.registry import METRICS
from quorumsgd.registry.options import Count

Average = Literal["auto", "binary", "macro", "micro", "weighted"]
Label = int | str | None  # a class by its name; the plan hands it on as the class's number


@dataclass
class Streaming:
    """A metric of torchmetrics, or anything else with `update` and `compute`. It sees no ignored label."""

    metric: Any
    scoring: Scoring | None
    takes_probabilities: bool = False  # torchmetrics would guess that anew for each batch

    def update(self, batch: Judged) -> None:
        outputs, targets = predictions_of(batch.outputs), batch.targets
        if batch.aligned is not None:
            outputs, targets, counted = batch.aligned
            if isinstance(self.scoring, Classes):
                outputs, targets = outputs[counted].float(), targets[counted]
                outputs = outputs.softmax(dim=-1) if self.takes_probabilities else outputs
            else:
                outputs, targets = (each.squeeze(-1) if each.ndim > 1 else each for each in (outputs, targets.long()))
            if not len(targets):
                return
        elif isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.numel() == targets.numel():
            outputs, targets = outputs.reshape(targets.shape).double(), targets.double()
        self.metric.update(*_on_host((outputs, targets)))

    def compute(self) -> float:
        return float(self.metric.compute())


@dataclass
class _MeanOfDefined:
    """torchmetrics scores a class as 0 if no sample has it, or all do."""

    by_class: Any
    classes: int | None  # None if the targets are 0 and 1
    positives: Any = 0
    samples: int = 0

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self.by_class.update(outputs, targets)
        self.positives += targets.bincount(minlength=self.classes) if self.classes else targets.sum(dim=0)
        self.samples += len(targets)

    def compute(self) -> float:
        with warnings.catch_warnings(action="ignore"):
            return float(self.by_class.compute()[(self.positives > 0) & (self.positives < self.samples)].mean())


@dataclass
class _OfOneClass:
    by_class: Any
    number: int

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        if outputs.ndim == 1:  # the probability of the class 1
            outputs = torch.stack([1 - outputs, outputs], dim=1)
        self.by_class.update(outputs, targets)

    def compute(self) -> float:
        with warnings.catch_warnings(action="ignore"):
            return float(self.by_class.compute()[self.number])


@dataclass
class WholeSet:
    """A function of all outputs and all targets. Batches of unequal length are padded, the targets with -100."""

    function: Callable[[Any, Any], Any]
    batches: list[tuple[Any, Any]] = field(default_factory=list)

    def update(self, batch: Judged) -> None:
        self.batches.append(_on_host((batch.outputs, batch.targets)))

    def compute(self) -> float:
        outputs, targets = zip(*self.batches, strict=True)
        return float(self.function(_joined(outputs, 0), _joined(targets, IGNORED)))


@dataclass
class Perplexity:
    total: Any = 0.0
    count: Any = 0

    def update(self, batch: Judged) -> None:
        assert batch.aligned is not None
        scores, labels, counted = batch.aligned
        labels = labels.where(counted, IGNORED).flatten()
        self.total += functional.cross_entropy(scores.flatten(0, -2).float(), labels, reduction="sum").double()
        self.count += counted.sum()

    def compute(self) -> float:
        return float((self.total / self.count).exp()) if self.count else math.nan


def own_meter(made: Any, scoring: Scoring | None) -> Meter:
    if not hasattr(made, "update") or not hasattr(made, "compute"):
        raise InputError(
            f"it is a {type(made).__name__}. Give a function of outputs and targets, or a torchmetrics one"
        )
    metric = copy.deepcopy(made)
    getattr(metric, "reset", lambda: None)()
    return Streaming(metric, scoring)


@METRICS.register("perplexity", lower_is_better=True)
def perplexity(scoring: Scoring | None) -> Meter:
    """The exponential of the mean cross-entropy over all labels that count."""
    _classes(scoring)
    return Perplexity()


@METRICS.register("f1")
def f1(scoring: Scoring | None, targets: Any, average: Average = "auto", positive: Label = None) -> Meter:
    """The F1 score. With [two classes](training.md#two-classes) it is that of the `positive` class, and otherwise
    the mean over the classes.
    """
    return _averaged("F1Score", scoring, targets, average, positive)


@METRICS.register("precision")
def precision(scoring: Scoring | None, targets: Any, average: Average = "auto", positive: Label = None) -> Meter:
    """The fraction of a class's predictions that are right. It is averaged as `f1` is."""
    return _averaged("Precision", scoring, targets, average, positive)


@METRICS.register("recall")
def recall(scoring: Scoring | None, targets: Any, average: Average = "auto", positive: Label = None) -> Meter:
    """The fraction of a class's samples that are found. It is averaged as `f1` is."""
    return _averaged("Recall", scoring, targets, average, positive)


@METRICS.register("auroc")
def auroc(scoring: Scoring | None, targets: Any) -> Meter:
    """The area under the ROC curve, averaged over the classes that some samples have and others lack."""
    meter = _of_classes("AUROC", scoring, targets, average=None)
    return replace(meter, metric=_MeanOfDefined(meter.metric, scoring.count if isinstance(scoring, Classes) else None))


@METRICS.register("average_precision")
def average_precision(
    scoring: Scoring | None, targets: Any, average: Average = "auto", positive: Label = None
) -> Meter:
    """The area under the curve of precision and recall. It is averaged as `f1` is."""
    return _averaged("AveragePrecision", scoring, targets, average, positive)


@METRICS.register("mcc")
def mcc(scoring: Scoring | None, targets: Any) -> Meter:
    """The Matthews correlation coefficient."""
    return _of_classes("MatthewsCorrCoef", scoring, targets)


@METRICS.register("top_k")
def top_k(scoring: Scoring | None, targets: Any, k: Count = 5) -> Meter:
    """How often the label is among the `k` highest outputs."""
    return _of_classes("Accuracy", _classes(scoring), targets, top_k=k, average="micro")


@METRICS.register("mae", lower_is_better=True)
def mae(scoring: Scoring | None) -> Meter:
    """The mean absolute error of a regression."""
    return _of_numbers("MeanAbsoluteError", scoring)


@METRICS.register("rmse", lower_is_better=True)
def rmse(scoring: Scoring | None) -> Meter:
    """The root of the mean squared error of a regression."""
    return _of_numbers("MeanSquaredError", scoring, squared=False)


@METRICS.register("r2")
def r2(scoring: Scoring | None) -> Meter:
    """The fraction of the targets' variance that a regression explains."""
    return _of_numbers("R2Score", scoring)


def _torchmetrics(name: str) -> Any:
    with needs_extra("metrics", "it"):
        import torchmetrics
    return getattr(torchmetrics, name)


def _classes(scoring: Scoring | None) -> Classes:
    if not isinstance(scoring, Classes):
        raise InputError("it needs a model with an output for each class, and a loss that rewards the right one")
    return scoring


def _averaged(name: str, scoring: Scoring | None, targets: Any, average: Average, positive: Label) -> Meter:
    if positive is None:
        return _of_classes(name, scoring, targets, average="macro" if average == "auto" else average)
    classes = 2 if isinstance(scoring, Binary) else _classes(scoring).count
    by_class = _torchmetrics(name)(task="multiclass", num_classes=classes, average=None)
    return Streaming(_OfOneClass(by_class, int(positive)), scoring, takes_probabilities=True)


def positive_of(meter: Meter) -> int | None:
    """Return the number of the class that a meter scores, if it scores one alone."""
    metric = getattr(meter, "metric", None)
    return metric.number if isinstance(metric, _OfOneClass) else None


def _of_classes(name: str, scoring: Scoring | None, targets: Any, **options: Any) -> Streaming:
    if not isinstance(scoring, Binary):
        task = {"task": "multiclass", "num_classes": _classes(scoring).count}
    elif targets.ndim == 2 and targets.shape[1] > 1:
        task = {"task": "multilabel", "num_labels": targets.shape[1]}
    else:
        task = {"task": "binary"}
    return Streaming(_torchmetrics(name)(**task, **options), scoring, takes_probabilities=True)


def _of_numbers(name: str, scoring: Scoring | None, **options: Any) -> Meter:
    if scoring is not None:
        raise InputError("it is for a regression, and the model predicts classes")
    return Streaming(_torchmetrics(name)(**options).set_dtype(torch.float64), None)


def _on_host(nest: Any) -> Any:
    return tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, nest)


def _joined(batches: tuple[Any, ...], padding: int) -> Any:
    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return None if parts[0] is None else parts
        arrays = [torch.atleast_1d(part) for part in parts]
        longest = [max(lengths) for lengths in zip(*(array.shape for array in arrays), strict=True)]
        gaps = ([(0, most - own) for most, own in zip(longest[1:], each.shape[1:], strict=True)] for each in arrays)
        pads = ([side for gap in reversed(of_one) for side in gap] for of_one in gaps)
        return torch.cat([functional.pad(array, pad, value=padding) for array, pad in zip(arrays, pads, strict=True)])

    return tree_map(join, *batches)
