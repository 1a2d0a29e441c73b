"""What the best constant prediction scores on the test set. A model that does no better has learnt nothing."""

import math

import numpy as np
import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.scoring import Binary, Classes
from quorumsgd.data.samples import all_targets
from quorumsgd.plan.loss import value_of
from quorumsgd.plan.plan import Plan
from quorumsgd.traits import Trait

QUANTILES = np.arange(1, 10) / 10  # the best constant under an absolute or a pinball loss is one of the targets'
LEAST_SHARE = 1e-12  # in place of 0, whose logarithm no loss takes


def constant_scores(plan: Plan) -> dict[str, float]:
    """Return `accuracy` and `test_loss`, or those of them that can be known."""
    data, learner, scoring = plan.data, plan.learner, plan.learner.scoring
    size = plan.config.eval_batch or plan.config.batch
    if not data.has_test or not plan.method.traits.offers(Trait.LABELS):
        return {}
    if isinstance(scoring, Classes):
        labels = data.test.labels
        scores = {} if labels is None else _of_classes(learner, scoring, torch.from_numpy(labels), size)
    elif not learner.calling.real_targets or (targets := all_targets(data.test)) is None:
        scores = {}
    elif isinstance(scoring, Binary):
        scores = _of_binary_labels(learner, scoring, targets.to(learner.dtype), size)
    else:
        scores = _of_numbers(learner, targets.to(learner.dtype), size)
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def _of_classes(learner: Learner, scoring: Classes, labels: Tensor, size: int) -> dict[str, float]:
    if not len(labels := labels[scoring.counted(labels)]):
        return {}
    counts = labels.bincount(minlength=scoring.count or 0).double()
    weighted = counts * torch.tensor(scoring.weights or 1.0)
    log_prior = (weighted / weighted.sum()).clamp(min=LEAST_SHARE).log().to(learner.dtype)
    weights = torch.tensor(scoring.weights)[labels] if scoring.weights else None
    return {
        "accuracy": float(counts.max()) / len(labels),
        "test_loss": _loss(learner, log_prior, labels, size, weights),
    }


def _of_binary_labels(learner: Learner, scoring: Binary, targets: Tensor, size: int) -> dict[str, float]:
    shares = targets.double().mean(dim=0)
    constant = shares.logit(LEAST_SHARE) if scoring.takes_logits else shares
    accuracy = float(torch.maximum(shares, 1 - shares).mean())
    return {"accuracy": accuracy, "test_loss": _loss(learner, constant.to(learner.dtype), targets, size)}


def _of_numbers(learner: Learner, targets: Tensor, size: int) -> dict[str, float]:
    constants = [targets.mean(dim=0), *torch.tensor(np.quantile(targets.numpy(), QUANTILES, axis=0)).to(targets.dtype)]
    best = min(_loss(learner, constant, targets, size) for constant in constants)
    # Under a loss such as Poisson's, an output is not the prediction itself, and these constants mean nothing.
    return {"test_loss": best} if _batch_loss(learner, targets[:size], targets[:size]) <= best else {}


def _loss(learner: Learner, constant: Tensor, targets: Tensor, size: int, weights: Tensor | None = None) -> float:
    """Take it in batches, as an evaluation does. `weights` are the samples' in the loss."""
    weights = torch.ones(len(targets)) if weights is None else weights
    total = 0.0
    for batch, own_weights in zip(targets.split(size), weights.split(size), strict=True):
        if weight := float(own_weights.sum()):
            total += weight * _batch_loss(learner, constant.expand(len(batch), *constant.shape).contiguous(), batch)
    return total / float(weights.sum()) if weights.any() else math.nan


def _batch_loss(learner: Learner, outputs: Tensor, targets: Tensor) -> float:
    if learner.calling.whole_outputs:  # the loss needs more of the model than its predictions
        return math.nan
    loss = value_of(learner.loss_of, outputs, targets)
    needs_a_column = math.isnan(loss) and outputs.ndim == 1
    return value_of(learner.loss_of, outputs.unsqueeze(1), targets) if needs_a_column else loss
