"""Checks every cell of a grid before the first one runs."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import torch

from quorumsgd.bench.grid import Grid, Point
from quorumsgd.bench.naming import cell_folder, rule_name, source_stamps
from quorumsgd.bench.record import Cell
from quorumsgd.errors import Infeasible, InputError, RunError
from quorumsgd.hardware.devices import usable_cores
from quorumsgd.launch.local import prepare_local
from quorumsgd.plan.data import DataCache
from quorumsgd.plan.memo import OF_THE_ROUND, Memo
from quorumsgd.plan.metrics import build_metrics
from quorumsgd.plan.prepare import check_names
from quorumsgd.system.processes import die_with

log = logging.getLogger("quorumsgd")

_loaded: DataCache = {}
_memo = Memo()


def check_cells(grid: Grid, out: Path) -> list[Cell]:
    """Raise for the first bad cell. It runs in other processes, since one that has computed may be unable to fork."""
    points, places = list(grid.points()), places_in(grid, sorted(grid.axes, key=_cost_of_a_change))
    order = sorted(range(len(points)), key=lambda index: places(points[index]))
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports for seconds, so do that once for all processes
    cells: dict[int, Cell] = {}
    warnings: dict[str, None] = {}
    count, fork = min(len(usable_cores()), 1 + len(points) // 16, 8), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, fork, die_with, (os.getpid(), [signal.SIGINT]))
    try:
        checked = pool.map(
            partial(_checked, grid, out),
            (points[index] for index in order),
            chunksize=max(8, len(points) // 16 // count),
        )
        for index, (cell, warned) in zip(order, checked, strict=True):
            cells[index], warnings = cell, warnings | dict.fromkeys(warned)
    except BrokenProcessPool:
        raise RunError("a process died while checking the cells. Try one with `quorumsgd check`.") from None
    finally:
        pool.shutdown(cancel_futures=True)
    for warning in warnings:
        log.warning(warning)
    return [cells[index] for index in range(len(points))]


def run_order(grid: Grid) -> Callable[[Point], list[int]]:
    """Seed by seed, so that a whole table is there early, and data set by data set, so that each loads seldom."""
    return places_in(grid, [key for stem in ("seed", "data") for key in grid.axes if key.partition(".")[0] == stem])


def places_in(grid: Grid, keys: Sequence[str]) -> Callable[[Point], list[int]]:
    places = {key: {label: place for place, label in enumerate(grid.axes[key])} for key in keys}
    return lambda point: [places[key][point[key]] for key in keys]


def _cost_of_a_change(key: str) -> int:
    """The keys that a check shares most work across come last, and so change most often."""
    stem = key.partition(".")[0]
    if stem in OF_THE_ROUND | {"optimizer"}:
        return 3
    return {"data": -1, "seed": 1, "split": 2}.get(stem, 0)


def described(point: Point) -> str:
    return ", ".join(f"{key} {label}" for key, label in point.items())


def _checked(grid: Grid, out: Path, point: Point) -> tuple[Cell, list[str]]:
    heard = BufferingHandler(sys.maxsize)
    log.handlers = [heard]
    try:
        config = grid.config(point)
        if grid.tuned and not config.validation:
            raise InputError("validation is 0, and tuning needs a validation split. Set validation to 0.1.")
        try:
            plan = prepare_local(config, _loaded, memo=_memo)
        except Infeasible as error:
            check_names(config)  # a slip must not hide behind too few workers
            return Cell(point, infeasible=" ".join(str(error).split())), []
    except InputError as error:
        raise InputError(f"in the cell with {described(point)}:\n{error}") from None
    config, sources = plan.config, source_stamps(plan.config)
    resolved = rule_name(plan), config.attack_name, config.attackers
    metrics = build_metrics(config, plan.data, plan.learner)
    signs = {metric.name: -1 if metric.lower_is_better else 1 for metric in metrics}
    cell = Cell(point, cell_folder(plan, out), "", *resolved, plan.campaigns.stops, sources, signs)
    return cell, [record.getMessage() for record in heard.buffer if record.levelno >= logging.WARNING]
