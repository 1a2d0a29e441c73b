"""A model's scores on held-out batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from quorumsgd.compute.calling import predictions_of
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.scoring import Aligned, Classes
from quorumsgd.data.samples import Batch
from quorumsgd.streams import global_stream

Scores = dict[str, float]


class Judged(NamedTuple):
    """One batch, as a metric gets it."""

    outputs: Any
    targets: Any
    aligned: Aligned | None  # if the outputs predict classes


class Meter(Protocol):
    def update(self, batch: Judged) -> None: ...

    def compute(self) -> float: ...


class Marks(NamedTuple):
    """A model's scores on some samples, and on parts of them, whose spread shows the noise."""

    whole: Scores
    folds: list[Scores] = []


@torch.no_grad()
def evaluate(learner: Learner, batches: Iterable[Batch], meters: Mapping[str, Meter] | None = None) -> Scores:
    """Return `test_loss`, `accuracy` if the outputs predict classes, and each meter's score."""
    tally = _Tally(learner, meters or {})
    for sums, judged in _judged(learner, batches):
        tally.add(sums, judged)
    return tally.scores()


@torch.no_grad()
def evaluate_in_folds(
    learner: Learner,
    batches: Iterable[Batch],
    meters: Callable[[], Mapping[str, Meter]],
    folds: int,
    metric: str | None,
) -> Marks:
    """The batches go to the folds in turn. Of the meters, the folds have only `metric`."""
    whole = _Tally(learner, meters())
    has_meter = metric in whole.meters
    parts = [_Tally(learner, {metric: meters()[metric]} if metric and has_meter else {}) for _ in range(folds)]
    for number, (sums, judged) in enumerate(_judged(learner, batches)):
        whole.add(sums, judged)
        if parts:
            parts[number % folds].add(sums, judged)
    return Marks(whole.scores(), [part.scores() for part in parts])


class _Tally:
    def __init__(self, learner: Learner, meters: Mapping[str, Meter]) -> None:
        self.meters = meters
        self._totals = torch.zeros(4, dtype=torch.float64, device=learner.device)  # so that no batch waits for a GPU

    def add(self, sums: Tensor, judged: Judged) -> None:
        self._totals += sums
        for meter in self.meters.values():
            meter.update(judged)

    def scores(self) -> Scores:
        loss_sum, weights, right, labels = self._totals.tolist()
        scores = {"accuracy": right / labels} if labels else {}
        if weights:
            scores["test_loss"] = loss_sum / weights
        return scores | {name: meter.compute() for name, meter in self.meters.items()}


def _judged(learner: Learner, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Judged]]:
    """Yield each batch with its weighted loss, its weight, and how many of how many labels are right."""
    learner.model.eval()
    scoring = learner.scoring
    for number, batch in enumerate(batches):
        with global_stream(number, learner.device) if learner.draws_in_evaluation else nullcontext():
            outputs, targets = learner.forward(batch)
            loss = learner.loss_of(outputs, targets).double()
        weight, aligned = loss.new_full((), batch.size), None
        right = counted = loss.new_zeros(())
        if scoring is not None:
            aligned = scoring.aligned(predictions_of(outputs), targets)
            right, counted = (scoring.is_right(aligned) & aligned.counted).sum(), aligned.counted.sum()
            if isinstance(scoring, Classes):  # its loss is a mean over the labels, and NaN if there is none
                weight = scoring.total_weight(targets)
                loss = loss.where(weight > 0, 0)
        yield torch.stack([loss * weight, weight, right, counted]), Judged(outputs, targets, aligned)
