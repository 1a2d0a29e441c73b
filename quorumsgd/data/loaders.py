"""Prepares a worker's next batches in other processes, through torch's DataLoader.

A batch follows from its number alone, so the model is the same for any number of loaders.
"""

import mmap
import multiprocessing
import os
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from multiprocessing.context import ForkContext
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset

from quorumsgd.data.samples import Batch, Images, Samples, is_plain
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError, QuorumError, Restartable, RunError, cause
from quorumsgd.system.clock import Clock
from quorumsgd.system.processes import STOP_SIGNALS, die_with, how_it_ended

BATCHES_AHEAD = 2  # for each loader
MOST_BY_DEFAULT = 4


def default_loaders(samples: Samples, device: torch.device, cores: int) -> int:
    """A GPU would wait for image files or their augmentation. On the CPU, loaders only take the computation's cores.

    A user's data set gets none unasked, since one that keeps state between samples gives other batches in a loader.
    """
    takes_work = isinstance(samples, Images) and not is_plain(samples)
    return min(MOST_BY_DEFAULT, cores) if takes_work and device.type != "cpu" else 0


class Loaders:
    """Start it on the main thread, before the process has other threads: it forks."""

    def __init__(self, shard: Shard, processes: int, threads: int, repeats: int, seconds: float) -> None:
        """A method may go back by `repeats` batches in the usual course of things. No batch takes over `seconds`."""
        self._shard, self._numbers = shard, _Numbers()
        self._reach, self._repeats = BATCHES_AHEAD * processes, repeats
        self._next, self._seconds = 0, seconds
        self._loader = DataLoader(
            _Batches(shard, threads),
            batch_size=None,
            sampler=self._numbers,
            num_workers=processes,
            collate_fn=lambda batch: batch,
            worker_init_fn=partial(_start_loader, os.getpid()),
            multiprocessing_context=_Forking(),
            generator=torch.Generator(),  # or it would draw from the global one
            prefetch_factor=BATCHES_AHEAD,
            persistent_workers=True,
        )
        others = set(multiprocessing.active_children())
        try:
            self._start_at(0)
        except OSError as error:
            raise RunError(f"cannot start {processes} loaders: {error.strerror}. Lower loaders.") from None
        self._processes = set(multiprocessing.active_children()) - others
        # torch would raise a loader's death wherever the main thread is, such as in the middle of a checkpoint.
        torch._C._remove_worker_pids(id(self._batches))
        self._batches._worker_pids_set = False  # type: ignore[attr-defined]

    def batch(self, number: int) -> Batch:
        if self._next - self._repeats <= number < self._next:
            return self._shard.load(number)
        for process in self._processes:
            if process.exitcode is not None:  # torch would take seconds to notice
                raise _loader_lost(f"it {how_it_ended(process.exitcode)}")
        fetched = threading.Event()  # torch's own timeout does not cover fetching a tensor
        threading.Thread(target=self._kill_unless, args=(fetched,), daemon=True).start()
        try:
            if not self._next <= number <= self._next + self._reach:
                self._start_at(number)
            while self._next <= number:
                batch, self._next = next(self._batches), self._next + 1
        except Exception as error:
            raise _loader_lost(cause(error).splitlines()[0]) from error
        finally:
            fetched.set()
        if isinstance(batch, str):
            raise InputError(batch)
        return batch

    def close(self) -> None:
        self._batches._shutdown_workers()  # type: ignore[attr-defined]
        self._kill()

    def _kill_unless(self, fetched: threading.Event) -> None:
        if not any(fetched.wait(left) for left in Clock().countdown(self._seconds)):
            self._kill()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _start_at(self, number: int) -> None:
        self._numbers.first = self._next = number
        self._batches: Iterator[Batch | str] = iter(self._loader)


def _loader_lost(detail: str) -> Restartable:
    return Restartable(
        f"a loader process has died or hangs ({detail}).\nIf memory or /dev/shm ran out, enlarge it or lower loaders. "
        "If a batch needs longer than deadline and patience together, raise patience."
    )


class _Forking(ForkContext):
    def Event(self) -> Any:
        """The usual one has a lock. A loader that died holding it would make its worker wait for ever."""
        return _SharedFlag()


class _SharedFlag:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._memory[0] = 1

    def is_set(self) -> bool:
        return bool(self._memory[0])


class _Numbers:
    first = 0

    def __iter__(self) -> Iterator[int]:
        return count(self.first)


class _Batches(Dataset[Batch | str]):
    def __init__(self, shard: Shard, threads: int) -> None:
        self._shard, self._threads = shard, threads

    def __getitem__(self, number: int) -> Batch | str:
        """Return the batch, or why it cannot be loaded. That matters only if the worker comes to ask for it."""
        try:
            return _shared(self._thread.submit(self._shard.load, number).result())
        except Exception as error:
            return cause(error) if isinstance(error, QuorumError) else f"data: loading failed with {cause(error)}"

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        """Transforms round as the worker's would only with its `threads`, and only a new thread can have a team."""
        return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(self._threads,))


def _shared(batch: Batch) -> Batch:
    """The queue's own thread would do this too, but if it failed, the worker would wait for the batch for ever."""

    def shared(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):  # as a copy, since a data set may fill the same buffer again
            return leaf if leaf.is_shared() else leaf.clone().share_memory_()
        pickle.dumps(leaf)
        return leaf

    try:
        return Batch(*tree_map(shared, tuple(batch)))
    except Exception as error:
        remedy = "Enlarge /dev/shm" if "shared memory" in str(error) else "Keep to tensors and plain values"
        raise InputError(f"a batch cannot leave its loader: {cause(error)}. {remedy}, or set loaders to 0.") from None


def _start_loader(parent: int, _: int) -> None:
    """A signal to the whole job must leave loaders alone, since their worker still has a step to finish."""
    die_with(parent, ignoring=STOP_SIGNALS)
    _own_read_positions()


def _own_read_positions() -> None:
    """Forked processes share their position in a file that was open before, and would read each other's samples."""
    for file in psutil.Process().open_files():
        if file.mode == "r":
            with suppress(OSError), open(f"/proc/self/fd/{file.fd}", "rb", buffering=0) as again:
                again.seek(file.position)
                os.dup2(again.fileno(), file.fd, inheritable=False)
