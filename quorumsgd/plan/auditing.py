"""`audit`: whether the server can repeat what the workers of a job compute, so that it bans no honest one."""

import platform
import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.portable_dropout import PortableDropout
from quorumsgd.data.samples import Batch
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.model_trial import are_close
from quorumsgd.streams import global_stream, user_stream
from quorumsgd.system.processes import in_child

TRIED_SAMPLES = 32  # enough to meet an augmentation that changes only some
RANDOM_HARDWARE = (
    "the hardware, on which the model's random draws depend and which audits must share unless audit is false,"
)


class Unrepeatable(InputError):
    def __init__(self, reason: str, other_fix: str) -> None:
        super().__init__(f"audit cannot recompute the replies, since {reason}.\nSet audit to false, or {other_fix}.")
        self.reason = reason


def check_enough_replies(job: Job, method: Method) -> None:
    """Check that a round has the replies to audit, and that the rule can go on after each ban."""
    config, rows = job.config, method.rows_per_round(job.config.workers)
    assert config.audits is not None
    if config.audits.replies > rows:
        raise Infeasible(
            f"audit asks for {config.audits.replies} replies, but a round has {rows}. Set audit to {rows} or less."
        )
    if config.round_f is not None or config.pools_shards:  # others stand in for the banned
        return
    for bans in range(1, config.f + 1):
        try:
            job.chain.check(rows - bans, config.f - bans)
        except InputError as error:
            raise Infeasible(f"once audits have banned {bans}, {error}") from None


def check_repeatable(job: Job) -> None:
    config, train = job.config, job.data.train
    assert train is not None
    samples = np.linspace(0, len(train) - 1, TRIED_SAMPLES).astype(np.int64)
    if not are_close(train.batch(samples, seed=1), train.batch(samples, seed=1)):
        raise Unrepeatable(
            f"data {config.data.name} gives other samples each time that it is read",
            "draw from the global generators of torch, numpy or random, which are seeded for each batch",
        )
    learner, batch = job.initial.copy(job.initial.device), small_batch(job)
    with user_stream(0):
        for name, compute in (
            (f"model {config.model.name}", partial(_outputs, learner, job.initial, batch)),
            (f"loss {config.loss.name}", partial(loss_on, learner, job.initial, batch)),
        ):
            unseeded = _unseeded_generators()
            if not are_close(compute(), compute()) or _unseeded_generators() != unseeded:
                raise Unrepeatable(
                    f"{name} does not follow from the weights, the batch and torch's generator alone",
                    "draw only from that generator, and keep any state in the model's buffers",
                )


def random_hardware(job: Job, rank: int) -> dict[str, str]:
    """Return what a cluster's process adds to the job's identity, so that a worker is refused rather than banned."""
    if not job.config.audits or not _draws_on_device(job):
        return {}
    name = partial(_hardware, choose_device(job.config.device, rank))
    may_start_cuda = choose_device(job.config.device, rank).type == "cuda" and not torch.cuda.is_initialized()
    return {RANDOM_HARDWARE: in_child(name, "names the GPU") if may_start_cuda else name()}


def check_one_kind_of_gpu(job: Job) -> None:
    """For a job on this host, whose ranks take the GPUs in turn. It starts CUDA."""
    config = job.config
    kinds = {_hardware(device) for device in {choose_device(config.device, rank) for rank in range(config.workers)}}
    if len(kinds) > 1 and _draws_on_device(job):
        raise Unrepeatable(
            f"model {config.model.name} draws random numbers, which differ between {' and '.join(sorted(kinds))}",
            "set CUDA_VISIBLE_DEVICES to GPUs of one kind",
        )


def _draws_on_device(job: Job) -> bool:
    """Whether the model draws anything besides portable masks, as attention's dropout and stochastic depth do."""
    learner, batch = job.initial.copy(job.initial.device), small_batch(job)
    learner.model.train()
    for module in learner.model.modules():
        if isinstance(module, PortableDropout):
            module.eval()
    with torch.no_grad(), global_stream(0), torch_threads(1):
        before = torch.get_rng_state()
        learner.loss_of(*learner.forward(batch))
        return not torch.get_rng_state().equal(before)


def _hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_properties(device).name if device.type == "cuda" else f"a CPU ({platform.machine()})"
    return f"{name} under torch {'.'.join(torch.__version__.split('.')[:2])}"


def small_batch(job: Job) -> Batch:
    return job.data.trial_batch(min(job.config.batch, 4))


@torch.no_grad()
def _outputs(learner: Learner, initial: Learner, batch: Batch) -> Any:
    learner.load(initial.buffers())
    learner.model.train()
    with global_stream(1):
        return learner.forward(batch)


@torch.no_grad()
def loss_on(learner: Learner, initial: Learner, batch: Batch) -> Tensor:
    outputs, targets = _outputs(learner, initial, batch)
    with global_stream(1):
        return learner.loss_of(outputs, targets)


def _unseeded_generators() -> str:
    """A gradient seeds only torch's generator."""
    return repr((random.getstate(), np.random.get_state()[2], np.random.get_state()[1].tolist()))  # type: ignore[index]
