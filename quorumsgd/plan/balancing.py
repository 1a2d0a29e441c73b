"""`balance_classes: true`: whether a job suits it, and a worker's shard under it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.config.schema import Config
from quorumsgd.data.class_balance import ClassBalance
from quorumsgd.data.samples import Data, Indices
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.plan.loss import value_of
from quorumsgd.streams import user_stream

log = logging.getLogger("quorumsgd")

# Options of a loss under which workers with other priors would no longer share one optimum.
UNFIT_LOSS_OPTIONS = ("label_smoothing", "weight")
ROWS_TRIED = 64
WHY_PAIRS = "the model learns to tell two classes apart only from a worker that holds both"


def check_balancing(config: Config, data: Data, shares: Sequence[Indices], learner: Learner) -> None:
    if data.classes is None or any(
        part.labels is None or part.labels.min() < 0 for part in (data.train, data.test) if part
    ):
        raise _refusal(f"a sample of data {config.data.name} has no single class")
    for option in UNFIT_LOSS_OPTIONS:
        if config.loss.options.get(option):
            raise _refusal(f"loss.{option} would undo its adjustment of the logits", f", or remove loss.{option}")
    with torch.no_grad(), user_stream(0):
        trial = learner.copy(learner.device)
        outputs, _ = trial.forward(data.trial_batch(min(config.batch, 4)))
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < data.classes:
        raise _refusal(f"model {config.model.name} does not return a logit for each of the {data.classes} classes")
    if not _is_cross_entropy(trial, outputs, data.classes):
        raise _refusal(
            f"loss {config.loss.name} is not plain cross-entropy, for which its adjustment of the logits is made",
            ", or loss to cross_entropy",
        )
    if data.train is not None and data.train.labels is not None:
        _check_pairs([np.bincount(data.train.labels[share], minlength=data.classes) > 0 for share in shares])


def balanced(shard: Shard, config: Config, data: Data) -> Shard:
    if shard.samples.labels is None or shard.samples.labels.min() < 0 or data.classes is None:
        raise _refusal(f"a sample of worker {shard.rank}'s data {config.data.name} has no single class")
    balance = ClassBalance(shard.indices, shard.samples.labels[shard.indices], data.classes)
    held = len(np.unique(shard.samples.labels)) if data.train is None else data.classes
    if config.workers * math.comb(held, 2) < math.comb(data.classes, 2):
        log.warning(
            f"worker {shard.rank} holds {held} of {data.classes} classes, and with balance_classes {WHY_PAIRS}. "
            "If the others hold as few, set balance_classes to false."
        )
    return replace(shard, balance=balance, log_prior=balance.log_prior)


def guarded_shard(shard: Shard, data: Data) -> Shard:
    """Return a shard as the guarded model trains on it. Call it before an attack poisons the shard."""
    prior, labels = data.class_prior, shard.samples.labels if data.class_prior else None
    if prior is None or labels is None:
        return shard
    balance = ClassBalance(shard.indices, labels[shard.indices], len(prior.shares), prior)
    return replace(shard, balance=balance, log_prior=balance.log_prior)


def _is_cross_entropy(learner: Learner, outputs: Tensor, classes: int) -> bool:
    """Whether it moves with the logits as cross-entropy does, up to a factor. Autograd would rule out a fork."""
    with user_stream(0):
        tries = (3 * torch.randn(16, ROWS_TRIED, outputs.shape[1], dtype=learner.dtype)).log_softmax(dim=-1)
        targets = torch.arange(ROWS_TRIED) % classes
        losses = (learner.loss_of, torch.nn.functional.nll_loss)
        values = torch.tensor([[value_of(loss, logits, targets) for logits in tries] for loss in losses]).double()
    own, plain = torch.nn.functional.normalize(values - values.mean(dim=1, keepdim=True))
    return bool(own.dist(plain) < 1e-3)


def _check_pairs(held: Sequence[NDArray[np.bool_]]) -> None:
    """`held` says for each worker which classes it holds."""
    holders = np.stack(held, axis=1)
    holders = holders[holders.any(axis=1)]
    kinds, counts = np.unique(holders, axis=0, return_counts=True)  # classes with the same holders are tried as one
    strangers = [counts[~kinds[:, kind].any(axis=1)].sum() for kind in kinds]
    apart, pairs = int(counts @ strangers) // 2, math.comb(len(holders), 2)
    reason = f"no worker holds both classes of {apart} of the {pairs} pairs, and {WHY_PAIRS}"
    if 2 * apart > pairs:
        raise _refusal(reason)
    if apart:
        log.warning(f"balance_classes is true, but {reason}. Compare with a run without it.")


def _refusal(reason: str, other_fix: str = "") -> InputError:
    return InputError(f"balance_classes is true, but {reason}. Set balance_classes to false{other_fix}.")
