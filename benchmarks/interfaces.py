"""The CPU time of each interface on a small and a large input, over that of plain code for the same work.

Name some of: commands run aggregate protect predict. The two sides take turns, and each counts with its best.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
import yaml

import quorumsgd
from benchmarks import plain
from benchmarks.ddp import timed_turns
from benchmarks.local_run import cost
from benchmarks.table import Table
from quorumsgd.hardware.devices import usable_cores
from tests.ddp.ranks import gloo_ranks

ROOT, OUT = Path(__file__).parents[1], "{out}"  # the latter stands for a new path in a command
COMMAND_TURNS, CALL_TURNS, LEAST_TURN_SECONDS, RANKS = 2, 5, 0.05, 3


class Size(NamedTuple):
    """No other benchmark has these numbers."""

    name: str
    rows: int
    features: int
    hidden: tuple[int, ...]
    workers: int
    steps: int
    updates: tuple[int, int]  # their number and length, for a rule


SMALL = Size("small", 730, 11, (28,), 7, 310, (7, 1_237))
LARGE = Size("large", 290_000, 37, (610, 430), 13, 130, (23, 1_700_003))


class Timing(NamedTuple):
    interface: str
    size: str
    baseline: str
    seconds: float
    plain_seconds: float
    target: float | None = None


def samples(size: Size) -> pandas.DataFrame:
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(rng.normal(50, 10, (size.rows, size.features - 2)).round(3)).add_prefix("x")
    frame["soil"] = rng.choice(["clay", "sand", "loam"], size.rows)
    frame["region"] = rng.choice(list("abcdefgh"), size.rows)
    frame[plain.LABEL] = np.select([frame.x0 > 55, frame.x1 > 52], ["wheat", "rye"], "oats")
    return frame


def job(size: Size, data: dict[str, str], **changes: Any) -> dict[str, Any]:
    model = {"name": "mlp", "hidden": list(size.hidden)}
    keys = {"transport": "inprocess", "device": "cpu", "workers": size.workers, "steps": size.steps}
    return keys | {"model": model, "data": data} | changes


@cache
def trained(size: Size, scratch: Path) -> tuple[Path, Path, Path]:
    """Return a table, a config that trains on it, and the folder of that run."""
    table, config, run = (scratch / f"{size.name}{suffix}" for suffix in (".csv", ".yaml", ""))
    samples(size).to_csv(table, index=False)
    config.write_text(yaml.safe_dump(job(size, {"name": "csv", "path": str(table), "label": plain.LABEL})))
    quorumsgd.run(config, run)
    return table, config, run


def best_of(turns: int, *measures: Callable[[], float]) -> list[float]:
    return [min(each) for each in zip(*([measure() for measure in measures] for _ in range(turns)), strict=True)]


def best_seconds(*calls: Callable[[], object]) -> list[float]:
    def seconds(call: Callable[[], object]) -> float:
        started, count = time.process_time(), 0
        while time.process_time() - started < LEAST_TURN_SECONDS:
            call()
            count += 1
        return (time.process_time() - started) / count

    return best_of(CALL_TURNS, *(partial(seconds, call) for call in calls))


def command_seconds(module: str, arguments: list[object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return cost(ROOT, "-m", module, *(f"{folder}/out" if each == OUT else str(each) for each in arguments))[0]


def commands(size: Size, scratch: Path) -> Iterator[Timing]:
    table, config, run = trained(size, scratch)
    training = ["run", table, OUT, size.workers, size.steps, *size.hidden]
    cases: dict[str, tuple[list[object], list[object], str]] = {
        "check": (["check", config], ["check", table], "pandas reads the table for torch"),
        "run": (["run", config, "--out", OUT], training, "a training script"),
        "run --set transport=rpc": (["run", config, "--out", OUT, "--set", "transport=rpc"], training, "the same"),
        "evaluate": (["evaluate", run], ["evaluate", run, table], "a script with pandas"),
        "predict": (["predict", run, table, "--out", OUT], ["predict", run, table, OUT], "a script with pandas"),
        "export": (["export", run, "--out", OUT], ["export", run, OUT], "safetensors copies the model"),
        "report": (["report", run], ["report", run, OUT], "matplotlib draws three figures"),
        "status": (["status", run], ["status", run], "a script prints the summary"),
    }
    if size is SMALL:  # these have no input that could be large
        cases["--help"] = ["--help"], ["help"], "an empty `argparse`"
        cases["list"] = ["list", "rules"], ["torch"], "`import torch`"
        cases["keys"] = ["keys", "--out", OUT], ["torch"], "`import torch`"
    for name, (own, by_hand, baseline) in cases.items():
        sides = partial(command_seconds, "quorumsgd", own), partial(command_seconds, "benchmarks.plain", by_hand)
        target = 2 if name == "predict" else None
        yield Timing(f"`quorumsgd {name}`", size.name, baseline, *best_of(COMMAND_TURNS, *sides), target)


def run(size: Size, scratch: Path) -> Iterator[Timing]:
    """A step's time is what a run takes more than one of a single step."""
    inputs = torch.randn(min(size.rows, 20_000), size.features, generator=torch.Generator().manual_seed(0))
    labels, path = inputs[:, :3].argmax(dim=1), scratch / f"{size.name}.npz"
    np.savez(path, x=inputs.numpy(), y=labels.numpy())

    def own(**changes: Any) -> None:
        quorumsgd.run(job(size, {"name": "npz", "path": str(path)}, eval_every=0, checkpoint_every=0, **changes))

    def by_hand() -> None:
        plain.train(plain.mlp([size.features, *size.hidden, 3]), inputs, labels, size.workers, size.steps)

    for name, keys in {"a step in one process": {}, "with `batched: true`": {"batched": True}}.items():
        whole, first, loop = best_seconds(partial(own, **keys), partial(own, steps=1, **keys), by_hand)
        step, target = (whole - first) / (size.steps - 1), 2 if size is SMALL else None
        yield Timing(f"`run`, {name}", size.name, "a plain loop", step, loop / size.steps, target)


def aggregate(size: Size, _: Path) -> Iterator[Timing]:
    rows, f = torch.randn(size.updates, generator=torch.Generator().manual_seed(0)), size.updates[0] // 5
    states = [{f"layer{place}": part.clone() for place, part in enumerate(row.chunk(19))} for row in rows]

    def median_of_states() -> object:
        return {name: torch.stack([each[name] for each in states]).median(dim=0).values for name in states[0]}

    median, mean = partial(rows.median, dim=0), partial(rows.mean, dim=0)
    cases = {
        "`aggregate`": (partial(quorumsgd.aggregate, rows, f=f), median, "`torch.median`"),
        "`aggregate`, `median`": (partial(quorumsgd.aggregate, rows, "median", f), median, "`torch.median`"),
        "`aggregate`, `average`": (partial(quorumsgd.aggregate, rows, "average"), mean, "`torch.mean`"),
        "`aggregate`, state dicts": (partial(quorumsgd.aggregate, states, f=f), median_of_states, "`torch.median`"),
        "`Aggregator`": (partial(quorumsgd.Aggregator(f=f), rows), median, "`torch.median`"),
    }
    for name, (own, by_hand, baseline) in cases.items():
        yield Timing(name, size.name, baseline, *best_seconds(own, by_hand))


def protect(size: Size, scratch: Path) -> Iterator[Timing]:
    """The mean over all ranks and steps, since only some steps check the weights."""
    rules = {"`protect`": "auto", "`protect`, `median`": "median"}
    with gloo_ranks(RANKS, Path(tempfile.mkdtemp(dir=scratch))) as on_all:
        steps = on_all(timed_turns, size.name, [None, *rules.values()], time.process_time)
    unprotected, *protected = np.mean(steps, axis=(0, 2))
    for name, seconds in zip(rules, protected, strict=True):
        yield Timing(f"{name}, a step", size.name, "plain DDP", seconds, unprotected)


def predict(size: Size, scratch: Path) -> Iterator[Timing]:
    _, _, folder = trained(size, scratch)
    loads = partial(quorumsgd.load, folder), partial(plain.load, folder)
    yield Timing("`load`", size.name, "safetensors and `load_state_dict`", *best_seconds(*loads))
    model, by_hand = quorumsgd.load(folder), partial(plain.chances, *plain.load(folder))
    frame = samples(size)[: 1 if size is SMALL else size.rows // 4]
    predictions = partial(model.predict_proba, frame), partial(by_hand, frame)
    yield Timing("`predict_proba`, a DataFrame", size.name, "pandas and the bare model", *best_seconds(*predictions))


def main() -> int:
    groups = {group.__name__: group for group in (commands, run, aggregate, protect, predict)}
    os.sched_setaffinity(0, usable_cores()[-1:])  # or idle threads that spin would count, on either side
    torch.set_num_threads(1)
    logging.getLogger("quorumsgd").setLevel(logging.ERROR)
    table = Table("interface", "input", "ms of CPU", "the baseline", "its ms", "ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for group in sys.argv[1:] or groups:
            for size in (SMALL, LARGE):
                for name, input_name, baseline, own, by_hand, target in groups[group](size, Path(scratch)):
                    ratio = table.against(own / by_hand, target)
                    table.row(name, input_name, _milliseconds(own), baseline, _milliseconds(by_hand), ratio)
    return table.missed


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):,g}"


if __name__ == "__main__":
    raise SystemExit(main())
