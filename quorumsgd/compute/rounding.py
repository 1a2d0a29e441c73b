"""Whether two processes round alike, and how to move a model by as much as other rounding would."""

import hashlib
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.data.samples import Data
from quorumsgd.hardware.devices import move, usable_cores
from quorumsgd.hardware.fp32_precision import Fp32Precision
from quorumsgd.task import Result

FINGERPRINT = "fingerprint"  # a value of a result

# How far each parameter is moved, as a share of itself, to see what rounding can do. Each is more than the rounding
# error of a weight in that precision.
JITTER = {"float32": 2.0**-15, "float16": 2.0**-11, "bfloat16": 2.0**-8}
JITTER_MARGIN = 2.0  # an audit puts so many times a jitter's effect down to rounding

# The beginnings of the environment variables with which the libraries choose their kernels.
KERNEL_VARIABLES = (
    *("ATEN_", "MKL_", "DNNL_", "ONEDNN_", "OPENBLAS_", "NPY_", "GLIBC_TUNABLES", "LD_PRELOAD"),
    *("CUBLAS", "CUDNN_", "NVIDIA_TF32", "TORCH_CUDNN", "TORCH_BLAS", "TORCH_MKLDNN", "TORCH_LINALG"),
)
CPU_FACTS = ("vendor_id", "cpu family", "model", "stepping", "cache size", "flags", "Features", "CPU ")


@dataclass(frozen=True)
class RoundingOptions:
    device: str
    threads: int
    deterministic: bool
    compile: bool
    batch: int
    cluster: object


@dataclass(frozen=True)
class Rounding:
    """What a process knows of its own rounding. By default, nobody shares it."""

    fingerprint: str | None = None  # processes with the same one give the same bits
    is_everyones: bool = False  # all workers give this process's bits, whatever they claim

    @classmethod
    def of(cls, learner: Learner, initial: Learner, data: Data, options: RoundingOptions) -> Self:
        """Call it in the process that computes on `learner`. It may take one gradient there, at the initial model."""
        is_serial = learner.device.type == "cpu" and options.threads == 1
        if options.compile or not (is_serial or options.deterministic):  # the compiler chooses by what it has seen
            return cls()
        if options.cluster is None and _has_one_kind_of_device(learner.device, options.device):
            return cls(is_everyones=True)
        digest = hashlib.sha256(repr(list(_facts(learner.device, options))).encode())
        digest.update(_probe(learner, initial, data, options.batch))
        return cls(digest.hexdigest()[:16])

    @property
    def values(self) -> dict[str, str]:
        """What a worker adds to each result."""
        return {} if self.fingerprint is None else {FINGERPRINT: self.fingerprint}

    def is_shared_by(self, result: Result) -> bool:
        return self.is_everyones or have_one_fingerprint(result, Result(values=self.values))


def have_one_fingerprint(one: Result, other: Result) -> bool:
    fingerprint = one.values.get(FINGERPRINT)
    return fingerprint is not None and fingerprint == other.values.get(FINGERPRINT)


def jitter_of(learner: Learner) -> float:
    is_narrow = any(parameter.dtype == torch.bfloat16 for parameter in learner.model.parameters())
    return JITTER["bfloat16" if is_narrow else learner.precision]


def jittered(parameters: Tensor, learner: Learner, seed: int, factor: float = 1) -> Tensor:
    parameters = move(parameters, learner.device).to(learner.dtype)
    generator = torch.Generator(learner.device).manual_seed(seed)
    noise = torch.randn(len(parameters), generator=generator, device=learner.device, dtype=learner.dtype)
    return parameters.addcmul(parameters, noise, value=factor * jitter_of(learner))


def _has_one_kind_of_device(device: torch.device, key: str) -> bool:
    if device.type == "cpu" or ":" in key:
        return True
    return len({_gpu(index) for index in range(torch.cuda.device_count())}) == 1


def _facts(device: torch.device, options: RoundingOptions) -> Iterator[object]:
    """Too many do no harm, since workers that differ in one are held to the tolerance."""
    yield torch.__version__, torch.__config__.show(), np.__version__, platform.python_version(), platform.libc_ver()
    yield platform.system(), platform.machine(), _cpu(), torch.backends.cpu.get_cpu_capability()
    yield options.threads, options.deterministic, torch.backends.mkldnn.enabled, Fp32Precision.current()
    yield sorted(item for item in os.environ.items() if item[0].startswith(KERNEL_VARIABLES))
    if options.threads > 1:  # MKL takes no more threads than there are cores
        yield len(usable_cores())
    if device.type == "cuda":
        yield _gpu(device.index), torch.version.cuda


def _cpu() -> list[str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:  # the model is unknown, so only this host is known to have it
        return [platform.node()]
    return [line for line in first_core.splitlines() if line.startswith(CPU_FACTS)]


def _gpu(index: int) -> tuple[str, int, int]:
    properties = torch.cuda.get_device_properties(index)
    return properties.name, properties.multi_processor_count, properties.total_memory


def _probe(learner: Learner, initial: Learner, data: Data, size: int) -> bytes:
    """A gradient shows what no list of facts has, such as another version of the model's or the data's library."""
    assert data.train is not None
    batch = data.train.batch(np.arange(size) % len(data.train), seed=0)
    learner.load(initial.snapshot())
    return learner.gradient([batch], seed=0)[0].cpu().numpy().tobytes()
