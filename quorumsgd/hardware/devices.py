"""Which device a process computes on, and with how many threads."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from quorumsgd.errors import InputError
from quorumsgd.hardware.gpus import gpu_count


def choose_device(name: str, rank: int = 0) -> torch.device:
    """Resolve the `device` key; ranks take the GPUs in turn. Counting them does not start CUDA, so a fork is safe."""
    gpus = 0 if name == "cpu" else gpu_count()
    if name == "cpu" or name == "auto" and not gpus:
        return torch.device("cpu")
    if not gpus:
        raise InputError(f"device is {name}, but torch finds no CUDA device here. Set device to cpu or auto.")
    index = int(name.partition(":")[2] or rank % gpus)
    if index >= gpus:
        raise InputError(f"device is {name}, but there are {gpus} CUDA devices. Set it from cuda:0 to cuda:{gpus - 1}.")
    return torch.device("cuda", index)


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def move(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Move a tensor, through pinned memory if it goes to or from a GPU. An upload does not wait for the GPU.

    Torch keeps pinned memory for good, so this is for what crosses in every step. Use `.cpu()` for the rest.
    """
    if tensor.device == device:  # the usual case, and several times a row
        return tensor
    device = torch.device(device)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    if tensor.is_cuda and device.type == "cpu":
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.to(device)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Copy without waiting for a GPU that the target may be on."""
    if target.is_cuda and source.is_cpu:
        target.copy_(source.pin_memory(), non_blocking=True)
    else:
        target.copy_(source)


def all_finite(tensor: Tensor) -> bool:
    """Check in one read, without a temporary."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return math.isfinite(tensor.sum().item()) or all(math.isfinite(bound.item()) for bound in tensor.aminmax())


def each_finite(tensors: Sequence[Tensor]) -> list[bool]:
    """Check many tensors, and wait only once for the GPU that some of them may be on."""
    on_gpu = {
        place: tensor
        for place, tensor in enumerate(tensors)
        if tensor.is_cuda and tensor.is_floating_point() and tensor.numel()
    }
    verdicts: dict[int, bool] = {}
    if on_gpu:
        bounds = torch.stack([bound for tensor in on_gpu.values() for bound in tensor.aminmax()])
        verdicts = dict(zip(on_gpu, bounds.view(-1, 2).isfinite().all(dim=1).tolist(), strict=True))
    return [verdicts[place] if place in verdicts else all_finite(tensor) for place, tensor in enumerate(tensors)]
