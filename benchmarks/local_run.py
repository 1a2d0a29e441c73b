"""A `quorumsgd run` in the background, watched through its folder, and what a whole command costs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import psutil
import yaml

EXAMPLES = Path(__file__).parents[1] / "examples"
ENDLESS = 10**7


def example(name: str, **changes: Any) -> dict[str, Any]:
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text()) | changes


def cost(folder: Path, *arguments: str) -> tuple[float, float]:
    """Return a Python command's CPU seconds, and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{arguments} failed:\n{log.read()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def until(condition: Callable[[], Any], seconds: float = 900) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError(f"nothing happened for {seconds} s")
        time.sleep(0.02)


class Tail:
    """The lines of a growing JSONL file."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._records: list[dict[str, Any]] = []

    def __call__(self) -> list[dict[str, Any]]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._position)
                whole = file.read().rpartition(b"\n")[0]
            self._position += len(whole) + bool(whole)
            self._records += map(json.loads, whole.splitlines())
        return self._records


class LocalRun:
    def __init__(self, config: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name)
        (folder / "job.yaml").write_text(yaml.safe_dump(config))
        self.out = folder / "out"
        self.metrics, self.events = Tail(self.out / "metrics.jsonl"), Tail(self.out / "events.jsonl")
        self._log = folder / "log.txt"
        self._launch(folder / "job.yaml")

    def resume(self, steps: int) -> None:
        """Let the run end, and then go on from its checkpoint up to a later step."""
        self.summary()
        self._launch("--resume", "--set", f"steps={steps}")

    def _launch(self, *arguments: object) -> None:
        command = [sys.executable, "-m", "quorumsgd", "run", *arguments, "--out", self.out]
        with self._log.open("w") as log:
            self.launcher = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.launcher.poll() is None:
            children = self.launcher.children()
            self.launcher.kill()
            psutil.wait_procs([self.launcher, *children], timeout=1)
        self._scratch.cleanup()

    def reach(self, step: int) -> None:
        until(lambda: len(self.metrics()) >= step or self.launcher.poll() is not None)
        if len(self.metrics()) < step:
            raise RuntimeError(self._log.read_text())

    def process(self, role: str, rank: int) -> psutil.Process:
        until((self.out / "processes.json").exists)
        listed = json.loads((self.out / "processes.json").read_text())
        return psutil.Process(next(each["pid"] for each in listed if (each["role"], each["rank"]) == (role, rank)))

    def summary(self) -> dict[str, Any]:
        if self.launcher.wait():
            raise RuntimeError(self._log.read_text())
        return json.loads((self.out / "summary.json").read_text())


def paces(runs: list[LocalRun], steps: int, turns: int) -> list[float]:
    """Return each run's median seconds a step. They take turns, so that the machine's mood affects them alike."""
    seconds: list[list[float]] = [[] for _ in runs]
    for run in runs:
        run.process("server", 0).suspend()
    for _ in range(turns):
        for run, times in zip(runs, seconds, strict=True):
            run.process("server", 0).resume()
            run.reach(len(run.metrics()) + 1 + steps)  # the first step holds the pause
            run.process("server", 0).suspend()
            times += [after["seconds"] - before["seconds"] for before, after in pairwise(run.metrics()[-1 - steps :])]
    return list(map(statistics.median, seconds))
