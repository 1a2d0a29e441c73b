"""Counting GPUs without starting CUDA, starting one, and telling when one has failed for good."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch

from quorumsgd.errors import InputError, cause
from quorumsgd.hardware.fp32_precision import FULL_PRECISION, fp32_precision_kept
from quorumsgd.system.processes import in_child

# What CUDA and its libraries say when the process's context may be beyond repair. Lack of memory is not that.
_FATAL = re.compile(r"CUDA (driver )?error: (?!out of memory|CUBLAS_STATUS_ALLOC_FAILED)|_STATUS_EXECUTION_FAILED")


def gpu_count() -> int:
    """Count without starting the driver in this process, which could then not fork."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "MIG-" in visible and not torch.cuda.is_initialized():  # NVML cannot count these, so torch asks the driver
        return _counted_in_child(visible, torch.cuda.device_count)
    return torch.cuda.device_count()


@contextmanager
def counting_safely() -> Iterator[None]:
    """Keep the driver stopped even if a user's code or a library asks torch for MIG devices."""
    with ExitStack() as undo:
        if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            count = gpu_count()
            _set_attribute(torch.cuda, "device_count", lambda: count, undo)
        yield


def use_device(device: torch.device) -> None:
    """Make it this thread's GPU. Pinned memory and libraries go to that one, and would otherwise start GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextmanager
def callers_gpu_kept() -> Iterator[None]:
    before = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        if before is not None:
            with suppress(RuntimeError):  # after a fatal error, which is the one to report
                torch.cuda.set_device(before)


def start_device(name: str, device: torch.device) -> None:
    """Use the device that the config's `name` resolved to, or say why a GPU that is listed does not work."""
    try:
        _compute_on(device)
    except Exception as error:
        raise InputError(
            f"device is {name}, and {device} is listed but cannot be used: {first_line(error)}\n"
            "Mend the driver or free the GPU, or set device to cpu."
        ) from error


def is_fatal(error: BaseException, device: torch.device) -> bool:
    """Whether CUDA is of no more use in this process after the error, as after an illegal memory access."""
    if _FATAL.search(str(error)):
        return True
    try:
        _compute_on(device)
    except Exception as again:
        return bool(_FATAL.search(str(again)))
    return False


def first_line(error: BaseException) -> str:
    """Describe an error without the paragraphs of general advice that CUDA and the compiler add."""
    return cause(error).partition("\n")[0][:500]


@contextmanager
def torch_settings(deterministic: bool, allows_tf32: bool) -> Iterator[None]:
    """Set torch up for computing, in a process that will fork no more."""
    with ExitStack() as undo:
        # NVML also lists a GPU that does not work, and torch's optimizers would then try to start it.
        _set_variable("PYTORCH_NVML_BASED_CUDA_CHECK", None, undo)
        if deterministic:
            _set_variable("CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"), undo)
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
            _set_attribute(torch.backends.cudnn, "benchmark", False, undo)
            _set_attribute(torch.utils.deterministic, "fill_uninitialized_memory", False, undo)  # it costs a pass
        if not allows_tf32:
            undo.enter_context(fp32_precision_kept())
            FULL_PRECISION.apply()
        yield


@cache
def _counted_in_child(visible: str, count: Callable[[], int]) -> int:
    return int(in_child(count, "counts the GPUs"))


def _compute_on(device: torch.device) -> None:
    if device.type == "cuda":
        use_device(device)
        torch.ones(1, device=device).sum().item()


def _set_attribute(owner: object, name: str, value: object, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _set_variable(name: str, value: str | None, undo: ExitStack | None = None) -> None:
    if undo is not None:
        undo.callback(_set_variable, name, os.environ.get(name))
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
