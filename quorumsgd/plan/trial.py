"""Tries a job on its device before step 1, so that what fails there is refused with its cause."""

from dataclasses import replace

import torch

from quorumsgd.compute.learner import Learner
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, cause
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import first_line, start_device, torch_settings
from quorumsgd.plan.auditing import check_one_kind_of_gpu
from quorumsgd.plan.batching import check_batched
from quorumsgd.plan.plan import Plan
from quorumsgd.system.processes import in_child


def try_job(plan: Plan, will_fork: bool = False) -> None:
    """A process that has started CUDA or computed cannot fork, so one that `will_fork` leaves this to a child."""
    config, device = plan.config, choose_device(plan.config.device)
    if will_fork and torch.cuda.is_initialized():
        raise InputError("the model or data started CUDA while it was built. Build them on the CPU, and set device.")
    if not (_may_fail_there(plan, device) or config.batched):
        return
    if will_fork:
        in_child(lambda: try_job(plan), f"tries the model on {device}")
        return
    with torch_settings(config.deterministic, config.allows_tf32), torch_threads(config.threads):
        if config.compile:
            torch.compiler.reset()  # torch stops compiling a function for which it has seen too many models
        learner = learner_on(plan, device)
        warm_up(plan, learner)
        if config.audits and device.type == "cuda":
            check_one_kind_of_gpu(plan.job)
        if config.batched:
            check_batched(plan.job, plan.method, learner)


def learner_on(plan: Plan, device: torch.device) -> Learner:
    start_device(plan.config.device, device)
    try:
        return plan.learner.copy(device)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"model {plan.config.model.name} does not fit on {device}: {first_line(error)}\n"
            "Free the GPU, run fewer processes on it, or set device to cpu."
        ) from error


def warm_up(plan: Plan, learner: Learner) -> None:
    """Take one gradient. Loading kernels and compiling then cost no round its deadline."""
    config = plan.config
    if not _may_fail_there(plan, learner.device):
        return
    batches = [plan.data.trial_batch(config.batch)]
    try:
        replace(learner, compiles=False).gradient(batches, seed=0)
    except Exception as error:
        if learner.device.type == "cpu" and not config.deterministic:
            raise InputError(
                f"model {config.model.name} fails to give a gradient for {config.batch} samples: {cause(error)}\n"
                "Mend the model or the loss, or lower batch."
            ) from error
        keys = "batch, device or deterministic" if config.deterministic else "batch or device"
        raise InputError(
            f"model {config.model.name} fails on {learner.device} with {first_line(error)}\n"
            f"Mend the model, which must keep its tensors as parameters or buffers, or change {keys}."
        ) from error
    try:
        if config.compile:
            learner.gradient(batches, seed=0)
    except Exception as error:
        raise InputError(
            f"compile is true, but model {config.model.name} fails under torch.compile with {first_line(error)}\n"
            "Compiling needs a C++ compiler, and on a GPU Triton too. Install them, or set compile to false."
        ) from error


def _may_fail_there(plan: Plan, device: torch.device) -> bool:
    config = plan.config
    return has_own_model_or_loss(config) or device.type != "cpu" or config.compile or config.deterministic


def has_own_model_or_loss(config: Config) -> bool:
    return any(":" in plugin.name for plugin in (config.model, config.loss))
