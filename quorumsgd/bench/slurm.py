"""Runs cells as a Slurm array. Results come back as files, so no pickle is ever loaded."""

import logging
import shlex
import shutil
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from quorumsgd.bench.record import outcome_in
from quorumsgd.config.load import config_yaml
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, Interrupted, RunError, shown
from quorumsgd.launch.slurm_queue import QueuedJob, slurm
from quorumsgd.plan.data import DataCache
from quorumsgd.plan.prepare import prepare
from quorumsgd.system.files import write_text
from quorumsgd.transport.base import StopRequest

log = logging.getLogger("quorumsgd")

MOST_TASKS = 1000  # Slurm's default limit on an array; beyond it a task runs several cells
MINUTES = 60  # for each task, unless --sbatch=--time says otherwise
POLL_SECONDS = 2


def check_slurm(out: Path, options: Sequence[str]) -> None:
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise InputError("--slurm needs sbatch, squeue and scancel. Run it on a login node of the cluster.")
    if set("%\n\\") & set(str(out)):
        raise InputError(f"Slurm would rewrite the path {shown(str(out))}. Choose an --out without % or backslash.")
    for option in options:
        if not option.startswith("--") or not option.isprintable():
            raise InputError(f"--sbatch cannot be {shown(option)}. Give a long option, as in --sbatch=--time=120.")


def await_earlier_array(out: Path, stop: StopRequest) -> None:
    """An array outlives the command that submitted it, and its cells must not start twice."""
    record = out / "slurm" / "array.txt"
    if not record.exists() or not shutil.which("squeue"):
        return
    array = QueuedJob.parse(record.read_text())
    if array.state():
        log.info(f"the Slurm array {array} of an earlier command is still running, so this one waits for it.")
        while array.state():
            _pause(stop)


def run_on_slurm(
    cells: Mapping[Path, Config], out: Path, jobs: int | None, options: Sequence[str], stop: StopRequest
) -> Generator[Path, None, None]:
    """Yield each cell's folder as it ends."""
    loaded = DataCache()
    for folder, config in cells.items():
        write_text(folder / "config.yaml", config_yaml(prepare(config, loaded).config))
    array = _submit(list(cells), out, jobs, max(config.threads for config in cells.values()), options)
    write_text(out / "slurm" / "array.txt", array.text + "\n")
    log.info(f"submitted the Slurm array {array}. Its logs are in {out / 'slurm'}.")
    left = list(cells)
    try:
        while left:
            _pause(stop)
            queued = array.state()
            for folder in [folder for folder in left if not queued or outcome_in(folder).status != "missing"]:
                left.remove(folder)
                yield folder
    except Interrupted:
        array.cancel()
        raise


def _submit(folders: list[Path], out: Path, jobs: int | None, threads: int, options: Sequence[str]) -> QueuedJob:
    count, script = min(len(folders), MOST_TASKS), out / "slurm" / "array.sh"
    command = [sys.executable, "-m", "quorumsgd.bench.cell"]
    tasks = [f"{task}) exec {shlex.join([*command, *map(str, folders[task::count])])} ;;\n" for task in range(count)]
    script.parent.mkdir(exist_ok=True)
    write_text(script, f'#!/bin/sh\ncase "$SLURM_ARRAY_TASK_ID" in\n{"".join(tasks)}esac\n')
    defaults = ["--job-name=quorumsgd-bench", f"--time={MINUTES}", f"--cpus-per-task={threads}", "--open-mode=append"]
    array = [f"--array=0-{count - 1}%{jobs or count}", f"--output={script.parent}/%A_%a.txt"]
    submitted = slurm("sbatch", "--parsable", *defaults, *options, *array, str(script))  # a later value counts
    if submitted.returncode:
        raise RunError(f"sbatch refused the array: {submitted.stderr.strip()}\nMend the --sbatch options.")
    return QueuedJob.parse(submitted.stdout)


def _pause(stop: StopRequest) -> None:
    for _ in range(10):
        stop.check()
        time.sleep(POLL_SECONDS / 10)
