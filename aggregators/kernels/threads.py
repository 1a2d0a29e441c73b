"""Runs a compiled kernel on several threads."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_THREADS: ContextVar[int | None] = ContextVar("kernel_threads", default=None)


@contextmanager
def kernel_threads(count: int) -> Iterator[None]:
    """Give the kernels another thread count than torch's. Their results are the same for every count."""
    token = _THREADS.set(count)
    try:
        yield
    finally:
        _THREADS.reset(token)


@cache
def _openmp_parallel() -> Any:
    """Find the entry to torch's own OpenMP team. Its idle threads spin, and would compete with a second pool."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def thread_count(most: int) -> int:
    return max(1, min(most, _THREADS.get() or torch.get_num_threads()))


def run_kernel(kernel: Any, slots: int, most_threads: int) -> None:
    threads = thread_count(most_threads)
    if threads <= 1:
        kernel(slots)
    elif parallel := _openmp_parallel():
        parallel(kernel, slots, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(kernel, slots)
            kernel(slots)
