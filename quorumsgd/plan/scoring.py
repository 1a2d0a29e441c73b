"""Finds out how a model's outputs predict the targets. Where that is unclear, there is no accuracy."""

import copy
import math
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quorumsgd.compute.calling import logits_of, predictions_of
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.scoring import Binary, Classes, Scoring
from quorumsgd.data.samples import IGNORED, Batch, Data, Labelled, Samples
from quorumsgd.models.pretrained import is_encoder_decoder, is_from_transformers
from quorumsgd.plan.loss import Loss, confident, value_of
from quorumsgd.streams import user_stream

PADDING_LABELS = (0, 1, 2, 3)  # which an own loss may skip, as it may the last class and the most frequent
LossAt = Callable[[Classes, Tensor, Tensor], float]  # of a layout, the predicted classes and the labels


def layouts(logits: Any, targets: Any, model: nn.Module, data: Data) -> list[Classes]:
    """Return the ways in which the shapes allow each target to be one class, the likeliest first."""
    if not isinstance(logits, Tensor) or not isinstance(targets, Tensor) or logits.ndim < 2:
        return []
    axes = [1, -1] if logits.ndim > 2 else [1]
    if logits.ndim == 3 and ("tokenizer" in data.notes or is_from_transformers(model)):
        axes = [-1] if data.is_causal else [-1, 1]
    are_one_hot = targets.is_floating_point()
    if are_one_hot:
        fitting = [axis for axis in axes if logits.shape == targets.shape and _add_up_to_one(targets, axis)]
    else:
        fitting = [axis for axis in axes if logits.select(axis, 0).shape == targets.shape]
    return [
        Classes(
            axis == -1,
            count=logits.shape[axis],
            are_probabilities=_add_up_to_one(logits.detach(), axis),
            are_one_hot=are_one_hot,
        )
        for axis in fitting
        if logits.shape[axis] > 1
    ]


def _add_up_to_one(outputs: Tensor, axis: int) -> bool:
    tolerance = 1e-2 if outputs.itemsize < 4 else 1e-4
    return bool(outputs.min() >= 0 and (outputs.sum(dim=axis) - 1).abs().max() < tolerance)


@torch.no_grad()
def find_scoring(learner: Learner, loss: Loss, batch: Batch, outputs: Any, targets: Any, data: Data) -> Scoring | None:
    logits = predictions_of(outputs)
    if loss.task.startswith("binary"):
        is_paired = isinstance(logits, Tensor) and isinstance(targets, Tensor) and logits.numel() == targets.numel()
        some = data.trial_batch(min(64, len(data.test))).targets if is_paired else None
        return None if some is None or ((some != 0) & (some != 1)).any() else Binary(loss.task == "binary logits")
    possible = [replace(each, ignored=loss.ignored) for each in layouts(logits, targets, learner.model, data)]
    if not possible or loss.task == "regression":
        return None
    if loss.task == "own":
        value = float(learner.loss_of(outputs, targets))
        return _like_cross_entropy(value, logits, targets, possible) or _with_other_terms(learner, batch, possible)
    if loss.is_torchs and loss.task == "classification":
        if possible[0].are_one_hot:  # torch divides by the number of samples then, whatever the class weights
            return possible[0]
        is_mean = getattr(loss.function, "reduction", "mean") == "mean"
        return replace(possible[0], weights=loss.class_weights, is_mean=is_mean)

    def loss_at(scoring: Classes, predicted: Tensor, labels: Tensor) -> float:
        scores = confident(predicted.roll(-1, 1) if scoring.shifted else predicted, scoring.count or 0).to(logits.dtype)
        scores = scores if scoring.are_last else scores.movedim(-1, 1).contiguous()
        return value_of(learner.loss_of, _with_logits(outputs, scores), _as_targets(labels, scoring))

    found = _rewarded(loss_at, possible[0].labels(targets), possible)
    return found and replace(found, is_mean=_is_mean_over_labels(loss_at, targets, found))


def may_differ_in_labels(scoring: Scoring | None, samples: Samples | None) -> bool:
    """Whether the loss is a mean over labels, of which two batches of these samples may have unequal numbers."""
    if not isinstance(scoring, Classes) or not scoring.is_mean:
        return False
    if samples is None or scoring.weights or scoring.ignored:
        return True
    known = samples.targets if isinstance(samples, Labelled) else samples.labels
    return known is None or not scoring.counted(torch.from_numpy(known)).all()


def _as_targets(labels: Tensor, scoring: Classes) -> Tensor:
    if not scoring.are_one_hot:
        return labels
    return functional.one_hot(labels, scoring.count or 0).float().movedim(-1, -1 if scoring.are_last else 1)


def _with_shifts(possible: list[Classes], targets: Tensor) -> Iterator[Classes]:
    yield from possible
    if targets.ndim == 2 and targets.shape[1] > 1 and not possible[0].are_one_hot:
        yield from (replace(each, shifted=True) for each in possible)


def _like_cross_entropy(loss: float, logits: Tensor, targets: Tensor, possible: list[Classes]) -> Classes | None:
    """For a model's own loss, which cannot be tried on other outputs."""
    gaps = {}
    for scoring in _with_shifts(possible, targets):
        for ignored in ((), (0,)):
            tried = replace(scoring, ignored=ignored, is_mean=not scoring.are_one_hot)
            gaps[tried] = abs(_cross_entropy(tried, logits, targets) - loss)
    tolerance = 8 * torch.finfo(logits.dtype).eps if logits.itemsize < 4 else 1e-5
    matches = [scoring for scoring, gap in gaps.items() if gap <= tolerance * abs(loss)]
    return min(matches, key=lambda scoring: (len(scoring.ignored), gaps[scoring]), default=None)


def _with_other_terms(learner: Learner, batch: Batch, possible: list[Classes]) -> Classes | None:
    """For a model's own loss with an auxiliary term: between good and bad labels, it changes as cross-entropy does."""

    def losses(scoring: Classes, labels: Tensor) -> tuple[float, float]:
        with user_stream(0):  # for the same dropout each time
            outputs, targets = learner.forward(Batch(batch.inputs, _as_targets(labels, scoring)))
        return float(learner.loss_of(outputs, targets)), _cross_entropy(scoring, predictions_of(outputs), targets)

    with user_stream(0):
        outputs, targets = learner.forward(batch)
    misfits = {}
    for scoring in _with_shifts(possible, targets):
        scores = predictions_of(outputs) if scoring.are_last else predictions_of(outputs).movedim(1, -1)
        extremes = [
            labels.roll(1, 1) if scoring.shifted else labels for labels in (scores.argmax(-1), scores.argmin(-1))
        ]
        if is_encoder_decoder(learner.model) and not scoring.shifted:  # all labels but the last are its inputs too
            extremes = [torch.cat([targets[:, :-1], labels[:, -1:]], dim=1) for labels in extremes]
        with suppress(Exception):  # it may take only certain labels
            (good, plain_good), (bad, plain_bad) = (losses(scoring, labels) for labels in extremes)
            misfits[scoring] = abs(math.log2((bad - good) / (plain_bad - plain_good)))
    best = min((each for each in misfits if misfits[each] <= 1), key=misfits.__getitem__, default=None)
    return best and replace(best, is_mean=misfits[best] < 0.05 and not best.are_one_hot)


def _cross_entropy(scoring: Classes, logits: Tensor, targets: Tensor) -> float:
    scores, labels, counted = scoring.aligned(logits, targets)
    return float(functional.cross_entropy(scores.flatten(0, -2).float(), labels.where(counted, IGNORED).flatten()))


def _is_mean_over_labels(loss_at: LossAt, targets: Tensor, scoring: Classes) -> bool:
    """Try a sample with all its labels right, beside one with half of them ignored and the rest right, or wrong."""
    if scoring.are_one_hot or scoring.count is None:
        return False
    label = max(set(range(scoring.count)) - set(scoring.ignored), default=0)
    right = torch.full((1, *targets.shape[1:]) if targets.ndim > 1 else (4,), label)
    fewer = right.clone()
    fewer.view(-1)[::2] = next(iter(scoring.ignored), IGNORED)
    many, few = float(scoring.total_weight(right)), float(scoring.total_weight(fewer))

    def is_mean_with(second: Tensor) -> bool:
        together = loss_at(scoring, torch.cat([right, second]), torch.cat([right, fewer]))
        weighted = many * loss_at(scoring, right, right) + few * loss_at(scoring, second, fewer)
        return math.isclose(together * (many + few), weighted, rel_tol=0.01)

    return is_mean_with(right) and is_mean_with((right + 1) % scoring.count)


def _rewarded(loss_at: LossAt, targets: Tensor, possible: list[Classes]) -> Classes | None:
    """Return the layout in which the loss likes right answers best, if it likes them better than wrong ones."""
    gains = {}
    for scoring in _with_shifts(possible, targets):
        count = scoring.count or 0
        labels = torch.randint(count, targets.shape)
        gain = loss_at(scoring, (labels + 1) % count, labels) - loss_at(scoring, labels, labels)
        if gain > 0:
            gains[scoring] = gain
    if not gains:
        return None
    best = max(gains, key=gains.__getitem__)
    if targets.ndim == 1 or best.count is None or best.are_one_hot:
        return best
    suspects = {*PADDING_LABELS, best.count - 1, int(targets.flatten().mode().values)} & set(range(best.count))
    is_half, ignored = torch.rand(targets.shape) < 0.5, set(best.ignored)
    for label in suspects if is_half.any() else ():
        other = torch.full_like(targets, (label + 1) % best.count)
        labels = other.masked_fill(is_half, label)
        if math.isclose(loss_at(best, labels, labels), loss_at(best, other, labels), rel_tol=1e-6):
            ignored.add(label)
    return replace(best, ignored=tuple(sorted(ignored)))


def _with_logits(outputs: Any, logits: Tensor) -> Any:
    if isinstance(outputs, Tensor):
        return logits
    if logits_of(outputs) is outputs:
        return [logits if part is predictions_of(outputs) else part for part in outputs]
    if hasattr(outputs, "_replace"):
        return outputs._replace(logits=logits)
    outputs = copy.copy(outputs)
    if isinstance(outputs, MutableMapping):
        outputs["logits"] = logits
    else:
        object.__setattr__(outputs, "logits", logits)
    return outputs
