"""Runs one cell in this process. `python -m quorumsgd.bench.cell FOLDER...` is a task of a Slurm array."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from quorumsgd.bench.record import outcome_in, record_failure
from quorumsgd.bench.sources import changed_source, fail_for
from quorumsgd.config.load import load_config
from quorumsgd.errors import Interrupted, cause
from quorumsgd.launch.local import prepare_local, run_plan
from quorumsgd.plan.prepare import Plan
from quorumsgd.record.callbacks import Callback
from quorumsgd.system.processes import how_it_ended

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
        results = run_plan(plan(), folder, True, Callback())
        if results != folder:
            record_failure(folder, f"server 0 did not finish. The results are in {results}.")
    except Interrupted:
        pass
    except (Exception, SystemExit) as error:
        log.error("the cell failed", exc_info=True)
        record_failure(folder, cause(error))
    finally:
        handler.close()
    if source := changed_source(folder):
        fail_for(source, folder, has_run=True)


def _stored_plan(folder: Path) -> Plan:
    config = load_config(folder / "config.yaml")
    return prepare_local(config, will_fork=config.transport != "inprocess")


def main(folders: list[Path]) -> None:
    """A cell that Slurm stops, as at the time limit, has not failed: it saves, and the next command resumes it."""
    child, stopping = 0, False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        if child:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGTERM)

    for number in (signal.SIGTERM, *WARNINGS):
        signal.signal(number, stop)
    for folder in folders:
        if stopping or outcome_in(folder).status != "missing":
            continue
        if not (child := os.fork()):  # a run with processes of its own needs a parent that has not computed
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for number in WARNINGS:
                signal.signal(number, signal.SIG_IGN)
            run_cell(partial(_stored_plan, folder), folder)
            os._exit(0)
        status, child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0
        if outcome_in(folder).status == "missing":
            if stopping or status in (0, -signal.SIGTERM):
                return
            record_failure(folder, f"its process {how_it_ended(status)}.")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
