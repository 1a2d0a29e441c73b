"""`quorumsgd.run`: a job from a script or a notebook."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, Interrupted
from quorumsgd.launch.fresh_interpreter import run_in_launcher
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.layout import config_to_resume
from quorumsgd.record.quality import shortcomings
from quorumsgd.record.sites import choice_text

log = logging.getLogger("quorumsgd")


def run(config: Any = None, out: str | os.PathLike[str] | None = None, *, resume: bool = False) -> dict[str, Any]:
    """Run a whole job on this host, with its server and all its workers, and wait until it has ended.

    Warnings go to the logger named `quorumsgd`.

    Args:
        config: The job, as a mapping of [config keys](config.md), the path of a YAML file, or a `Config`. Where a key
            takes a plug-in, such as `model`, `data` or `rule`, you may pass your own function or class. `None` runs
            the default job, or with `resume` the job that is stored in `out`.
        out: The folder for [the run's files](run-folder.md), such as the trained model. With `None`, no files are kept.
        resume: Whether to continue the run in `out` from its last checkpoint.

    Returns:
        The contents of the run's `summary.json`. A run that diverges returns too, and its `status` says so.

    Raises:
        QuorumError: The config is not valid, or the run has failed.
        KeyboardInterrupt: A signal, such as Ctrl-C, has stopped the run.

    Example:
        job = {"workers": 9, "f": 2, "attack": "reverse", "steps": 100}
        summary = quorumsgd.run(job, out="runs/first")
        print(summary["accuracy"])
    """
    if out is None:
        if resume:
            raise InputError("resume needs the run's folder. Pass it as out.")
        with tempfile.TemporaryDirectory(prefix="quorumsgd-") as scratch:
            return run(config, scratch)
    folder = Path(out).expanduser().absolute()
    summary = _run(load_config(config_to_resume(folder) if resume and config is None else config), folder, resume)
    for shortcoming in shortcomings(summary):
        log.warning(f"{shortcoming}.")
    if summary.get("chosen"):
        log.info(f"{choice_text(summary)}.")
    return summary


def _run(config: Config, folder: Path, resume: bool) -> dict[str, Any]:
    try:
        if config.transport != "inprocess":
            return run_in_launcher(config, folder, resume)
        from quorumsgd.hardware.gpus import callers_gpu_kept
        from quorumsgd.launch.local import run_job
        from quorumsgd.record.summary import read_summary

        with callers_gpu_kept():
            return read_summary(run_job(config, folder, resume, Callback()))
    except Interrupted as interruption:
        raise KeyboardInterrupt(str(interruption)) from None
