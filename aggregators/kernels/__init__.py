"""The passes over the n x d matrix that all rules share, for the CPU, for CUDA and in plain torch."""

import importlib.util
from functools import cache

import torch

from quorumsgd.aggregators.kernels.cpu import CpuKernels
from quorumsgd.aggregators.kernels.plain import Kernels


@cache
def kernels_for(device: torch.device) -> type[Kernels]:
    if device.type == "cpu":
        return CpuKernels
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from quorumsgd.aggregators.kernels.cuda import TritonKernels

        return TritonKernels
    return Kernels
