"""Runs cells side by side on this host, each in a process of its own, with its share of the cores and GPUs."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from quorumsgd.bench.cell import run_cell
from quorumsgd.bench.record import outcome_in, record_failure
from quorumsgd.config.schema import Config
from quorumsgd.devices import usable_cores
from quorumsgd.errors import InputError
from quorumsgd.runtime.dealing import DataCache
from quorumsgd.runtime.plan import Plan, prepare
from quorumsgd.runtime.process import die_with, exit_now
from quorumsgd.transport.base import StopRequest

SAVE_SECONDS = 30  # that a cell has for its checkpoint after a signal


def default_jobs(configs: list[Config]) -> int:
    """One cell for each GPU if the cells use one, or else as many as the cores have threads for."""
    gpus = torch.cuda.device_count() if any(config.device != "cpu" for config in configs) else 0
    return gpus or max(1, len(usable_cores()) // max(config.threads for config in configs))


def run_locally(cells: Mapping[Path, Config], jobs: int | None, stop: StopRequest) -> Generator[Path, None, None]:
    """Yield each cell's folder as it ends."""
    slots = min(len(cells), jobs or default_jobs(list(cells.values())))
    waiting, loaded = deque(cells.items()), DataCache()
    running: dict[int, tuple[BaseProcess, Path]] = {}
    try:
        while waiting or running:
            stop.check()
            if waiting and (free := set(range(slots)) - running.keys()):
                folder, config = waiting.popleft()
                arguments = (_prepared(config, loaded), folder, min(free), slots, os.getpid())
                process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
                process.start()
                running[min(free)] = process, folder
                continue
            wait([process.sentinel for process, _ in running.values()], timeout=0.2)
            for slot in [slot for slot, (process, _) in running.items() if not process.is_alive()]:
                stop.check()  # the signal may be what ended it
                ended, folder = running.pop(slot)
                if ended.exitcode and outcome_in(folder).status == "missing":
                    record_failure(folder, _cause_of_death(ended.exitcode))
                yield folder
    finally:
        _end([process for process, _ in running.values()])


def _prepared(config: Config, loaded: DataCache) -> Callable[[], Plan]:
    """Prepare before the fork, so that cells share the data. If a file has changed since the check, the cell fails."""
    try:
        plan = prepare(config, loaded)
    except InputError:
        return lambda: prepare(config)
    return lambda: plan


def _child(plan: Callable[[], Plan], folder: Path, slot: int, slots: int, parent: int) -> None:
    die_with(parent)
    os.setpgid(0, 0)  # Ctrl-C reaches it once, from the parent
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if 1 < slots <= len(cores := usable_cores()) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores[slot::slots])
    if (gpus := torch.cuda.device_count()) > 1 and slots > 1 and ":" not in plan().config.device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[slot % gpus : gpus : slots])
    run_cell(plan, folder)
    exit_now(0)


def _cause_of_death(status: int) -> str:
    if status > 0:
        return f"its process exited with status {status}."
    return f"its process was killed by {signal.Signals(-status).name}. If memory ran out, lower --jobs."


def _end(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(SAVE_SECONDS)
        process.kill()
        process.join()
