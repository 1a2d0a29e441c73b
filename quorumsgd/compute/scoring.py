"""How a model's outputs predict classes, for a job in which that is clear."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Aligned(NamedTuple):
    scores: Tensor  # with the classes last; in a binary task, the probability of each label
    labels: Tensor
    counted: Tensor  # which labels are not ignored


@dataclass(frozen=True)
class Classes:
    """Each target is one class: of a sample, a pixel or a token."""

    are_last: bool = False  # on the outputs' axes; otherwise they are on axis 1
    shifted: bool = False  # whether each position predicts the target of the next
    ignored: tuple[int, ...] = ()  # besides those below 0 or beyond the classes
    count: int | None = None
    weights: tuple[float, ...] = ()  # of the classes in the loss, if they differ
    are_probabilities: bool = False  # whether the model ends in a softmax
    are_one_hot: bool = False  # whether a target has a share for each class; the largest is then its label
    is_mean: bool = False  # whether the loss is known to divide by `total_weight`

    def aligned(self, outputs: Tensor, targets: Tensor) -> Aligned:
        scores = outputs if self.are_last else outputs.movedim(1, -1)
        labels = self.labels(targets)
        return Aligned(scores[:, :-1] if self.shifted else scores, labels, self.counted(labels))

    def labels(self, targets: Tensor) -> Tensor:
        if self.are_one_hot:
            return targets.argmax(dim=-1 if self.are_last else 1)
        return targets[:, 1:] if self.shifted else targets

    def counted(self, targets: Tensor) -> Tensor:
        counted = targets >= 0 if self.count is None else (targets >= 0) & (targets < self.count)
        for label in self.ignored:
            counted = counted & (targets != label)
        return counted

    def total_weight(self, targets: Tensor) -> Tensor:
        """Return what the loss divides its sum by."""
        labels = self.labels(targets)
        counted = self.counted(labels)
        if not self.weights:
            return counted.sum().double()
        weights = torch.tensor(self.weights, dtype=torch.float64, device=labels.device)
        return (weights[labels.where(counted, 0)] * counted).sum()

    def has_no_label(self, targets: Tensor) -> bool:
        return not self.counted(self.labels(targets)).any()

    def predicted(self, aligned: Aligned) -> Tensor:
        return aligned.scores.argmax(dim=-1)

    def is_right(self, aligned: Aligned) -> Tensor:
        best, predicted = aligned.scores.max(dim=-1)
        return (predicted == aligned.labels) & ~best.isnan()


@dataclass(frozen=True)
class Binary:
    """Each target is 0 or 1, and a sample may have several."""

    takes_logits: bool = True

    def aligned(self, outputs: Tensor, targets: Tensor) -> Aligned:
        scores = outputs.reshape(targets.shape).to(torch.promote_types(outputs.dtype, torch.float32))
        return Aligned(scores.sigmoid() if self.takes_logits else scores, targets, (targets == 0) | (targets == 1))

    def predicted(self, aligned: Aligned) -> Tensor:
        return (aligned.scores > 0.5).long()

    def is_right(self, aligned: Aligned) -> Tensor:
        return (self.predicted(aligned) == aligned.labels) & ~aligned.scores.isnan()


Scoring = Classes | Binary
