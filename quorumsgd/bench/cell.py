"""Runs one cell in this process. `python -m quorumsgd.bench.cell FOLDER...` is a task of a Slurm array."""

import logging
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quorumsgd.bench.record import outcome_in, record_failure
from quorumsgd.bench.sources import changed_source, fail_for
from quorumsgd.config.load import load_config
from quorumsgd.errors import Interrupted, cause
from quorumsgd.launch.local import prepare_local, run_plan
from quorumsgd.plan.plan import Plan
from quorumsgd.record.callbacks import Callback
from quorumsgd.system.processes import Child, how_it_ended, ignore_signals

log = logging.getLogger("quorumsgd")

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # as `sbatch --signal` and some clusters send before the time limit


def run_cell(plan: Callable[[], Plan], folder: Path) -> None:
    """Leave a summary or a failure, unless a signal comes first."""
    if source := changed_source(folder):
        fail_for(source, folder, has_run=False)
        return
    handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
    log.handlers, log.propagate = [handler], False
    try:
        run_plan(plan(), folder, True, Callback())
    except Interrupted:
        pass
    except (Exception, SystemExit) as error:
        log.error("the cell failed", exc_info=True)
        record_failure(folder, cause(error))
    finally:
        handler.close()
    if source := changed_source(folder):
        fail_for(source, folder, has_run=True)


def record_death(folder: Path, child: Child, advice_if_killed: str = "") -> None:
    """Fail a cell whose process has ended badly, and has left neither a summary nor a failure."""
    status = child.wait()
    if status != 0 and outcome_in(folder).status == "missing":
        advice = advice_if_killed if status < 0 else ""
        reason = child.last_words() or f"its process {how_it_ended(status)}. {advice}"
        record_failure(folder, str(reason).strip())


def _stored_plan(folder: Path) -> Plan:
    config = load_config(folder / "config.yaml")
    return prepare_local(config, will_fork=config.transport != "inprocess")


def _run_stored_cell(folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ignore_signals(*WARNINGS)
    run_cell(partial(_stored_plan, folder), folder)


def main(folders: list[Path]) -> None:
    """A cell that Slurm stops, as at the time limit, has not failed: it saves, and the next command resumes it."""
    child: Child | None = None
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        if child is not None:
            child.terminate()

    for number in (signal.SIGTERM, *WARNINGS):
        signal.signal(number, stop)
    for folder in folders:
        if stopping or outcome_in(folder).status != "missing":
            continue
        # A run with processes of its own needs a parent that has not computed.
        child = Child(partial(_run_stored_cell, folder))
        was_stopped = child.wait() in (0, -signal.SIGTERM) or stopping
        if was_stopped and outcome_in(folder).status == "missing":
            return
        record_death(folder, child)


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
