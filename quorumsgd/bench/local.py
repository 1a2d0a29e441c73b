"""Runs cells side by side on this host. Each slot is a process with its share of the cores and GPUs."""

import gc
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from quorumsgd.bench.cell import record_death, run_cell
from quorumsgd.bench.record import outcome_in
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.hardware.devices import usable_cores
from quorumsgd.hardware.gpus import gpu_count
from quorumsgd.launch.environment import hide_unused_gpus
from quorumsgd.plan.data import DataCache
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.registry.table import forget_user_files
from quorumsgd.system.processes import Child, end
from quorumsgd.transport.base import StopRequest

SAVE_SECONDS = 30  # that a cell has for its checkpoint after a signal
SMALL_CELLS_ON_A_GPU = 4  # a small cell keeps a core busy launching kernels, and the GPU mostly idle
MOST_NUMBERS_IF_SMALL = 1 << 25  # in the rows of all workers together


@dataclass
class _Slot:
    process: Child
    pipe: Connection  # it takes the next cell's folder, and says when that cell has ended
    device: str  # as its first cell named it
    folder: Path


def default_jobs(configs: list[Config], loaded: DataCache) -> int:
    """As many cells as the cores have threads for, and on GPUs at least one and at most a few for each."""
    by_cores = max(1, len(usable_cores()) // max(config.threads for config in configs))
    gpus = gpu_count() if any(config.device != "cpu" for config in configs) else 0
    if not gpus:
        return by_cores
    sizes = {repr((config.model, config.data, config.method, config.workers)): config for config in configs}
    small = all(_is_small(config, loaded) for config in sizes.values())
    return gpus * (max(1, min(SMALL_CELLS_ON_A_GPU, by_cores // gpus)) if small else 1)


def run_locally(cells: Mapping[Path, Config], jobs: int | None, stop: StopRequest) -> Generator[Path, None, None]:
    """Yield each cell's folder as it ends."""
    waiting, loaded = deque(cells), DataCache()
    count = min(len(cells), jobs or default_jobs(list(cells.values()), loaded))
    slots: dict[int, _Slot] = {}
    try:
        while waiting or slots:
            stop.check()
            free = set(range(count)) - slots.keys()
            if waiting and free:
                slots[min(free)] = _start_slot(cells, waiting.popleft(), loaded, min(free), count)
                continue
            wait([each for slot in slots.values() for each in (slot.pipe, slot.process.sentinel)], timeout=0.2)
            for number, slot in list(slots.items()):
                if not slot.pipe.poll() and slot.process.poll() is None:
                    continue
                stop.check()  # the signal may be what ended it
                ended = slot.folder
                if not (_is_ready(slot) and waiting and _hand_over(slot, waiting, cells[waiting[0]])):
                    _retire(slots.pop(number))
                yield ended
    finally:
        end([slot.process for slot in slots.values()], SAVE_SECONDS)


def _is_small(config: Config, loaded: DataCache) -> bool:
    with suppress(InputError):
        numbers = config.workers * prepare(config, loaded).learner.size
        return config.transport == "inprocess" and numbers <= MOST_NUMBERS_IF_SMALL
    return False


def _shares_process(config: Config) -> bool:
    """A CUDA context takes seconds to make, so cells on a GPU take turns in one. Any other cell forks anew."""
    return config.device != "cpu" and config.transport == "inprocess" and not config.compile and gpu_count() > 0


def _start_slot(cells: Mapping[Path, Config], folder: Path, loaded: DataCache, number: int, count: int) -> _Slot:
    config = cells[folder]
    plan = _prepared(config, loaded)
    ours, theirs = Pipe()

    def main() -> None:
        _take_share(number, count, config.device)
        hide_unused_gpus(config.device)
        run_cell(plan, folder)
        if _shares_process(config):
            _run_further_cells(cells, folder, loaded, theirs)

    with theirs:
        return _Slot(Child(main), ours, config.device, folder)


def _prepared(config: Config, loaded: DataCache) -> Callable[[], Plan]:
    """Prepare before the fork, so that cells share the data. If a file has changed since the check, the cell fails."""
    try:
        plan = prepare(config, loaded)
    except InputError:
        return lambda: prepare(config)
    return lambda: plan


def _take_share(number: int, count: int, device: str) -> None:
    os.setpgid(0, 0)  # Ctrl-C reaches it once, from the parent
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    cores = usable_cores()
    if 1 < count <= len(cores) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores[number::count])
    if device in ("auto", "cuda") and count > 1 and gpu_count() > 1:
        gpus = gpu_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[number % gpus : gpus : count])


def _run_further_cells(cells: Mapping[Path, Config], folder: Path, loaded: DataCache, pipe: Connection) -> None:
    """Stop after a cell that failed, since it may have left the GPU unusable to this process."""
    while outcome_in(folder).status in ("finished", "diverged"):
        pipe.send_bytes(b"ready")
        name = pipe.recv_bytes()
        if not name:
            return
        folder = Path(os.fsdecode(name))
        forget_user_files()  # so that no cell sees what another has left in a plug-in's globals
        gc.collect()
        run_cell(partial(prepare, cells[folder], loaded), folder)


def _is_ready(slot: _Slot) -> bool:
    with suppress(EOFError, OSError):
        return slot.pipe.poll() and bool(slot.pipe.recv_bytes())
    return False


def _hand_over(slot: _Slot, waiting: deque[Path], config: Config) -> bool:
    with suppress(OSError):
        if config.device == slot.device and _shares_process(config):
            slot.pipe.send_bytes(os.fsencode(waiting[0]))
            slot.folder = waiting.popleft()
            return True
    return False


def _retire(slot: _Slot) -> None:
    with slot.pipe, suppress(OSError):
        slot.pipe.send_bytes(b"")
    record_death(slot.folder, slot.process, "If memory ran out, lower --jobs.")
