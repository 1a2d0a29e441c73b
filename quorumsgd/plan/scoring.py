"""Finds out how a model's outputs predict the targets. Where that is unclear, there is no accuracy."""

import copy
import math
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quorumsgd.compute.calling import logits_of, predictions_of
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.scoring import Binary, Classes, Scoring
from quorumsgd.data.samples import IGNORED, Data
from quorumsgd.plan.loss import Loss, confident, value_of

PADDING_LABELS = (0, 1, 2, 3)  # which an own loss may skip, as it may the last class and the most frequent


def layouts(logits: Any, targets: Any, data: Data) -> list[Classes]:
    """Return the ways in which the shapes allow each target to be one class."""
    if not isinstance(logits, Tensor) or not isinstance(targets, Tensor) or targets.is_floating_point():
        return []
    if logits.ndim != targets.ndim + 1 or logits.ndim < 2:
        return []
    axes = [1, -1] if logits.ndim > 2 else [1]
    if data.is_causal:
        axes = [-1]
    fitting = [axis for axis in axes if logits.select(axis, 0).shape == targets.shape and logits.shape[axis] > 1]
    return [
        Classes(axis == -1, count=logits.shape[axis], are_probabilities=_add_up_to_one(logits.detach(), axis))
        for axis in fitting
    ]


def _add_up_to_one(outputs: Tensor, axis: int) -> bool:
    tolerance = 1e-2 if outputs.itemsize < 4 else 1e-4
    return bool(outputs.min() >= 0 and (outputs.sum(dim=axis) - 1).abs().max() < tolerance)


@torch.no_grad()
def find_scoring(learner: Learner, loss: Loss, outputs: Any, targets: Any, data: Data) -> Scoring | None:
    logits = predictions_of(outputs)
    if loss.task.startswith("binary"):
        is_paired = isinstance(logits, Tensor) and isinstance(targets, Tensor) and logits.numel() == targets.numel()
        some = data.trial_batch(min(64, len(data.test))).targets if is_paired else None
        return None if some is None or ((some != 0) & (some != 1)).any() else Binary(loss.task == "binary logits")
    possible = [replace(each, ignored=loss.ignored) for each in layouts(logits, targets, data)]
    if not possible or loss.task == "regression":
        return None
    if loss.is_torchs and loss.task == "classification":
        return replace(possible[0], weights=loss.class_weights)
    if loss.task == "own":
        return _like_cross_entropy(float(learner.loss_of(outputs, targets)), logits, targets, possible)

    def loss_at(scoring: Classes, predicted: Tensor, labels: Tensor) -> float:
        scores = confident(predicted.roll(-1, 1) if scoring.shifted else predicted, scoring.count or 0).to(logits.dtype)
        scores = scores if scoring.are_last else scores.movedim(-1, 1).contiguous()
        return value_of(learner.loss_of, _with_logits(outputs, scores), labels)

    return _rewarded(loss_at, targets, possible)


def _with_shifts(possible: list[Classes], targets: Tensor) -> Iterator[Classes]:
    yield from possible
    if targets.ndim == 2 and targets.shape[1] > 1:
        yield from (replace(each, shifted=True) for each in possible)


def _like_cross_entropy(loss: float, logits: Tensor, targets: Tensor, possible: list[Classes]) -> Classes | None:
    """For a model's own loss, which cannot be tried on other outputs."""
    gaps = {}
    for scoring in _with_shifts(possible, targets):
        for ignored in ((), (0,)):
            scores, labels, counted = replace(scoring, ignored=ignored).aligned(logits, targets)
            plain = functional.cross_entropy(scores.flatten(0, -2).float(), labels.where(counted, IGNORED).flatten())
            gaps[replace(scoring, ignored=ignored)] = abs(float(plain) - loss)
    tolerance = 8 * torch.finfo(logits.dtype).eps if logits.itemsize < 4 else 1e-5
    matches = [scoring for scoring, gap in gaps.items() if gap <= tolerance * abs(loss)]
    return min(matches, key=lambda scoring: (len(scoring.ignored), gaps[scoring]), default=None)


def _rewarded(
    loss_at: Callable[[Classes, Tensor, Tensor], float], targets: Tensor, possible: list[Classes]
) -> Classes | None:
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
    if targets.ndim == 1 or best.count is None:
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
