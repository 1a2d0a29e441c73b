"""Runs a job in a fresh interpreter, since the caller's may have threads or CUDA and then cannot fork.

The job goes down to it as a pickle, so that a notebook's own rules and models arrive; only JSON comes back.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import cloudpickle

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, QuorumError, RunError, cause
from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.registry import REGISTRIES, normalise
from quorumsgd.registry.table import LIVE_OBJECTS
from quorumsgd.system.processes import die_with, end, error_report, exit_now, how_it_ended, reported_error

log = logging.getLogger("quorumsgd")

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main()"


@contextmanager
def interpreter(module: str, descriptor: int, config: Config, *arguments: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a module's `main`, which calls `inherited` and `unpack`, until the block ends."""
    command = [sys.executable, "-c", _BOOTSTRAP.format(module), str(os.getpid()), str(descriptor), *map(str, sys.path)]
    with tempfile.TemporaryFile() as job:
        _pack(job, config, arguments)
        # In a session of its own it hears of a Ctrl-C once, from us.
        child = subprocess.Popen(
            command, stdin=job, pass_fds=[descriptor], env=ENVIRONMENT | dict(os.environ), start_new_session=True
        )
    try:
        yield child
    finally:
        end([child])


def inherited() -> int:
    """Tie this interpreter to its caller, and return the descriptor that leads there."""
    die_with(int(sys.argv[1]))
    return int(sys.argv[2])


def run_in_launcher(config: Config, out: Path, resume: bool) -> dict[str, Any]:
    reader, writer = os.pipe()
    with (
        open(reader) as reports,
        open(writer, "w") as theirs,
        interpreter(__name__, writer, config, out, resume) as launcher,
    ):
        theirs.close()
        try:
            return _follow(launcher, reports)
        except KeyboardInterrupt:
            launcher.terminate()
            with suppress(QuorumError):
                _follow(launcher, reports)
            raise


def main() -> None:
    reports = _Reports(inherited())
    log.addHandler(reports)
    log.setLevel(logging.INFO)
    from quorumsgd.launch.local import run_job
    from quorumsgd.record.callbacks import Callback
    from quorumsgd.record.summary import read_summary

    try:
        config, (out, resume) = unpack()
        reports.send(summary=read_summary(run_job(config, out, resume, Callback())))
    except QuorumError as error:
        reports.send(**error_report(error))
    exit_now(0)


class _Reports(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._pipe = os.fdopen(descriptor, "w", buffering=1)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(level=record.levelno, log=record.getMessage())

    def send(self, **report: Any) -> None:
        self._pipe.write(json.dumps(report) + "\n")


def _follow(launcher: "subprocess.Popen[bytes]", reports: IO[str]) -> dict[str, Any]:
    for report in map(json.loads, reports):
        if "summary" in report:
            return dict(report["summary"])
        if "error" in report:
            raise reported_error(report)
        log.log(report["level"], report["log"])
    ending = how_it_ended(launcher.wait())
    raise RunError(f"the run's launcher {ending}. See its output above, and pass resume=True to go on.")


def _pack(file: IO[bytes], config: Config, arguments: tuple[Any, ...]) -> None:
    names = set(_plugin_names(config))
    spellings = {normalise(name) for name in names}
    entries = [
        (kind, entry)
        for kind, registry in REGISTRIES.items()
        for entry in registry.own()
        if normalise(entry.name) in spellings
    ]
    live = {name: LIVE_OBJECTS[name] for name in names & LIVE_OBJECTS.keys()}
    for name in names - live.keys():
        source, _, attribute = name.partition(":")
        if source == "__main__" and hasattr(sys.modules[source], attribute):
            live[name] = getattr(sys.modules[source], attribute)
    fresh = [(kind, replace(entry)) for kind, entry in entries]  # without what they have cached
    try:
        _PicklerWithHooks(file).dump((config, arguments, fresh, live))
    except Exception as error:
        raise InputError(
            f"your plug-ins cannot be sent to other processes: {cause(error)}.\n"
            "Put them in a file and name them as file.py:attribute, or set transport to inprocess."
        ) from error
    file.seek(0)


class _PicklerWithHooks(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.nn.Parameter) and value.requires_grad:
            from quorumsgd.compute.copies import add_hooks, hooks_of

            hooks = hooks_of(value)
            if any(hooks):
                return *value.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)[:2], hooks, None, None, add_hooks
        return super().reducer_override(value)


def unpack() -> tuple[Config, tuple[Any, ...]]:
    from quorumsgd.hardware.devices import torch_threads

    with torch_threads(1):
        config, arguments, entries, live = cloudpickle.load(sys.stdin.buffer)
    LIVE_OBJECTS.update(live)
    for kind, entry in entries:
        REGISTRIES[kind].add(entry)
    return config, arguments


def _plugin_names(config: Config) -> Iterator[str]:
    for _, value in config:
        for plugin in value if isinstance(value, tuple) else [value]:
            if isinstance(plugin, Plugin):
                yield from plugin.name.split("+")
