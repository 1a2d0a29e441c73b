"""Drawing by class, for `balance_classes` and for the class prior: whether a job suits it, and a shard under it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.aggregators.guarded import Guarded
from quorumsgd.attacks.campaign import Campaign, Campaigns
from quorumsgd.compute.learner import Learner
from quorumsgd.config.schema import Config
from quorumsgd.data.class_balance import ClassBalance
from quorumsgd.data.class_prior import ClassPrior, agreed_prior, class_counts
from quorumsgd.data.samples import Data, Indices, Samples
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.loss import value_of
from quorumsgd.streams import user_stream
from quorumsgd.traits import Trait

log = logging.getLogger("quorumsgd")

# Options of a loss under which workers with other priors would no longer share one optimum.
UNFIT_LOSS_OPTIONS = ("label_smoothing", "weight")
ROWS_TRIED = 64
WHY_PAIRS = "the model learns to tell two classes apart only from a worker that holds both"


class Misfit(NamedTuple):
    reason: str
    other_fix: str = ""


def check_balancing(config: Config, data: Data, shares: Sequence[Indices], learner: Learner) -> None:
    misfit = _misfit_of_data(config, data, data.train, data.test) or _misfit_of_model(config, data, learner)
    if misfit:
        raise _refusal(*misfit)
    if data.train is not None and data.train.labels is not None:
        _check_pairs([np.bincount(data.train.labels[share], minlength=data.classes or 0) > 0 for share in shares])


def with_class_prior(job: Job, method: Method, campaigns: Campaigns) -> tuple[Job, str]:
    """Return the job with the prior that it trains under, if any, and what the start-up line says of that."""
    prior, note = None, ""
    if isinstance(job.chain.rule, Guarded) and job.config.f and not job.config.balance_classes:
        prior, reason = _class_prior(job, method, campaigns)
        note = ". The class prior is on" if prior else f". The class prior is off, since {reason}"
    return replace(job, data=replace(job.data, class_prior=prior)), note


def drawn_by_class(shard: Shard, job: Job) -> Shard:
    """Return a shard as the job's rule trains on it. The plain model of a vote has another rule, and so no prior."""
    if job.config.balance_classes:
        return _balanced(shard, job.config, job.data)
    prior = job.data.class_prior
    if prior is None or not isinstance(job.chain.rule, Guarded):
        return shard
    labels = None if shard.samples.labels is None else shard.samples.labels[shard.indices]
    # A worker with one class would have nothing to learn, and rows of zeros would clip the others' to nothing.
    if labels is None or not 0 <= labels.min() < labels.max():
        return replace(shard, log_prior=torch.zeros(len(prior.shares)))
    balance = ClassBalance(shard.indices, labels, len(prior.shares), prior)
    return replace(shard, balance=balance, log_prior=balance.log_prior)


def _balanced(shard: Shard, config: Config, data: Data) -> Shard:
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


def _class_prior(job: Job, method: Method, campaigns: Campaigns) -> tuple[ClassPrior | None, str]:
    """Return the prior, or why there is none."""
    config, data = job.config, job.data
    if misfit := _misfit_of_draws(config, method, data) or _misfit_of_data(config, data, data.train):
        return None, misfit.reason
    prior = data.class_prior  # which a cluster's private site has been told
    if counts := _counts_by_shard(job):
        claimed = [_claim(campaigns.of(shard * method.ranks_per_shard), own) for shard, own in counts.items()]
        prior = agreed_prior(claimed, config.f)
    if prior is None:
        return None, "the workers' mixes of classes do not call for one" if counts else "the sites have agreed on none"
    if misfit := _misfit_of_model(config, data, job.initial):
        return None, misfit.reason
    return prior, ""


def _counts_by_shard(job: Job) -> dict[int, list[int]]:
    train, classes, agreement = job.data.train, job.data.classes, job.data.agreement
    if train is not None and train.labels is not None and classes is not None:
        return {shard: class_counts(train.labels[share], classes) for shard, share in enumerate(job.shares)}
    return {shard: own.classes for shard, own in agreement.counts.items() if own.classes} if agreement else {}


def _claim(campaign: Campaign | None, counts: list[int]) -> list[int]:
    """Counts are stated before the first step, when an attack that starts later is still honest."""
    return campaign.attack.claimed_counts(counts) if campaign and 1 in campaign.window else counts


def _misfit_of_draws(config: Config, method: Method, data: Data) -> Misfit | None:
    if not method.traits.offers(Trait.LABELS) or not method.traits.offers(Trait.DRAWS_BY_CLASS):
        return Misfit(f"method {config.method.name} cannot draw by class")
    if data.is_stream:
        return Misfit("a stream cannot be drawn by class")
    if ":" in config.method.name and not method.traits.offers(Trait.ONE_POINT):  # it may bypass `Site.gradient`
        return Misfit(f"method {config.method.name} may not adjust the logits")
    return None


def _misfit_of_data(config: Config, data: Data, *parts: Samples | None) -> Misfit | None:
    if data.classes is None or any(part.labels is None or part.labels.min() < 0 for part in parts if part):
        return Misfit(f"a sample of data {config.data.name} has no single class")
    return None


def _misfit_of_model(config: Config, data: Data, learner: Learner) -> Misfit | None:
    assert data.classes is not None
    for option in UNFIT_LOSS_OPTIONS:
        if config.loss.options.get(option):
            return Misfit(f"loss.{option} would undo its adjustment of the logits", f", or remove loss.{option}")
    with torch.no_grad(), user_stream(0):
        trial = learner.copy(learner.device)
        outputs, _ = trial.forward(data.trial_batch(min(config.batch, 4)))
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < data.classes:
        return Misfit(f"model {config.model.name} does not return a logit for each of the {data.classes} classes")
    if not _is_cross_entropy(trial, outputs, data.classes):
        return Misfit(
            f"loss {config.loss.name} is not plain cross-entropy, for which its adjustment of the logits is made",
            ", or loss to cross_entropy",
        )
    return None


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
