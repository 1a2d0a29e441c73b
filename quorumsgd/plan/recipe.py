"""The usual recipe: epochs, the learning rate's schedule, and what suits the optimizer."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from quorumsgd.compute.chosen_schedule import resolve_schedule
from quorumsgd.compute.fine_tuning import chosen_optimizer
from quorumsgd.compute.optimizer import OptimizerFactory, Schedule, resolve_optimizer, undecayed
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.samples import Data, Indices
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.claims import PLAUSIBLE, capped, minority
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Method

log = logging.getLogger("quorumsgd")

WORKER_MOMENTUM = 0.9  # robust rules need some momentum on noisy gradients


def schedule_of(config: Config, is_for_workers: bool = False) -> Schedule:
    def optimizer() -> OptimizerFactory:
        return resolve_optimizer(config.optimizer, config._folders)[1]

    schedule = resolve_schedule(config.schedule, "schedule", config.steps, optimizer, config._folders)
    if is_for_workers and schedule.cycles_momentum:
        raise InputError(
            f"schedule {config.schedule.name} changes the momentum, and in method {config.method.name} workers are "
            "told only the learning rate. Set schedule.cycle_momentum to false."
        )
    return schedule


def steps_of(config: Config, data: Data, shares: Sequence[Indices], method: Method) -> int:
    """An epoch has as many steps as a plain loop's, whose batch is all that a step trains on."""
    if config.epochs is None:
        return config.steps
    in_a_step = method.batches_per_round(config.workers) * config.accumulate * config.batch
    samples = sum(map(len, shares)) if data.agreement is None else _claimed_samples(config, data.agreement, method)
    return math.ceil(round(config.epochs * math.ceil(samples / in_a_step), 9))


def _claimed_samples(config: Config, agreement: Agreement, method: Method) -> float:
    """A site that was not there for the survey counts as one of the middle size."""
    sizes = {rank: counts.samples for rank, counts in agreement.counts.items() if counts.samples}
    if len(agreement.counts) - len(sizes) > config.f or not sizes:
        why = "their data is a stream" if agreement.counts else "the server's test set takes the place of a survey"
        raise InputError(f"epochs needs the sites' sample counts, and they tell none, since {why}. Set steps instead.")
    believed = capped(list(sizes.values()), minority(config.f, len(sizes)), PLAUSIBLE)
    for (rank, claimed), size in zip(sizes.items(), believed, strict=True):
        if size < claimed:
            log.warning(
                f"worker {rank} claims {claimed:,} samples, over {PLAUSIBLE} times what the others have, so an epoch "
                f"counts {size:,.0f} of them. If the claim is true, raise epochs or set steps."
            )
    absent = config.workers // method.ranks_per_shard - len(sizes)
    return float(believed.sum() + absent * np.median(believed)) * (1 - config.validation)


def batch_of(given: Config, data: Data) -> int:
    if data.batch is None or "batch" not in given.model_fields_set:
        return data.batch or given.batch
    if data.batch != given.batch:
        log.warning(f"each worker takes batch={given.batch} samples, and not the DataLoader's {data.batch}.")
    return given.batch


def with_optimizer(config: Resolved, model: nn.Module) -> tuple[Resolved, OptimizerFactory]:
    chosen = chosen_optimizer(config.optimizer, config.model, model, from_scratch="sgd")
    optimizer, build = resolve_optimizer(chosen, config._folders, config.clip_grad_norm)
    words = optimizer.options.get("no_decay")
    if words and isinstance(words, list) and not undecayed(model, words):
        log.warning(
            f"optimizer.no_decay changes nothing, since no trained parameter's name holds {' or '.join(words)}."
        )
    return config.model_copy(update={"optimizer": optimizer}), build


def with_one_momentum(config: Resolved, optimizer: torch.optim.Optimizer, schedule: Schedule) -> Resolved:
    """A second momentum on top of the optimizer's can cost much accuracy. A schedule may give it one, too."""
    if config.worker_momentum is not None:
        return config
    settings = {**optimizer.defaults, **schedule.settings(0)}
    has_own = settings.get("momentum") or settings.get("beta1") or (settings.get("betas") or [0])[0]
    return config.model_copy(update={"worker_momentum": 0.0 if has_own else WORKER_MOMENTUM})
