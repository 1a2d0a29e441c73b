"""The default defence on the standard test. Name some of: steady seldom cost slow_server."""

import logging
import statistics
import sys
import tempfile
import threading
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.bench.grid import read_grid
from quorumsgd.bench.labels import label_of
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.launch.local import prepare_local, run_plan
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.summary import SUCCESS, read_summary
from quorumsgd.registry import ATTACKS

STANDARD = read_grid(Path("standard")).base | {"transport": "inprocess", "eval_every": 0, "eval_batch": 2000}
SEEDS = (1, 2, 3)
DATA: dict[Any, Any] = {}


def standard(seed: int, steps: int = 400, **keys: Any) -> dict[str, Any]:
    schedule = STANDARD["schedule"] | {"milestones": [steps * 3 // 4]}
    config = load_config(STANDARD | {"seed": seed, "steps": steps, "schedule": schedule} | keys)
    with tempfile.TemporaryDirectory() as folder:
        return read_summary(run_plan(prepare_local(config, DATA), Path(folder), False, Callback()))


@cache
def clean(seed: int, steps: int = 400, precision: str = "float32") -> dict[str, Any]:
    return standard(seed, steps, f=0, precision=precision, batched=precision == "float32")


def mean(summaries: list[dict[str, Any]], name: str) -> float:
    return statistics.fmean(summary[name] for summary in summaries)


def count_clean(runs: list[dict[str, Any]], cleans: list[dict[str, Any]]) -> int:
    return sum(one["model_sha256"] == other["model_sha256"] for one, other in zip(runs, cleans, strict=True))


def steady() -> int:
    """Every attack of the registry with its defaults, but for the one that seldom lies."""
    table = Table("attack", "the clean run's hash, with 3 of 15 attacking", "with 12 of 15", "most steps undone")
    for name in sorted({entry.name for entry in ATTACKS.entries()} - {"none", "rare_lies"}):
        try:
            runs = {f: [standard(seed, f=f, attack=name) for seed in SEEDS] for f in (3, 12)}
        except InputError as error:
            table.row(name, f"refused: {error}", "", "")
            continue
        same = [count_clean(runs[f], [clean(seed) for seed in SEEDS]) for f in runs]
        cells = [table.against(count, len(SEEDS), at_least=True, digits=0) for count in same]
        table.row(name, *cells, max(each["undone_steps"] for f in runs for each in runs[f]))
    return table.missed


def seldom_attacks(steps: int, goal: str) -> dict[str, dict[str, Any]]:
    rare, fall = {"name": "rare_lies", "goal": goal}, steps * 3 // 4
    return {
        "each lies once in 40 steps": rare,
        "5 steps of lies, just before the rate falls": rare | {"period": 1, "start": fall - 15, "stop": fall - 11},
        "5 steps of lies, just before the last 10": rare | {"period": 1, "final_steps": 15, "spared_steps": 10},
        "within the tolerance, in every step": {"name": "within_tolerance", "goal": goal},
    }


def seldom() -> int:
    """Each cell is the worst goal's mean over the seeds."""
    table = Table("precision", "steps", "3 liars", "points lost", "a backdoor succeeds, %", "runs with the clean hash")
    for precision, steps in product(("float32", "bfloat16"), (400, 1600)):
        cleans = [clean(seed, steps, precision) for seed in SEEDS]
        goals = ("decay", "backdoor", "pixel_backdoor") if precision == "float32" else ("pixel_backdoor",)
        for name in seldom_attacks(steps, ""):
            keys = {"precision": precision, "batched": precision == "float32"}
            attacks = [seldom_attacks(steps, goal)[name] for goal in goals]
            by_goal = [[standard(seed, steps, attack=attack, **keys) for seed in SEEDS] for attack in attacks]
            lost = max(mean(cleans, "accuracy") - mean(runs, "accuracy") for runs in by_goal)
            scored = zip(goals, by_goal, strict=True)
            success, goal = max((mean(runs, SUCCESS), goal) for goal, runs in scored if SUCCESS in runs[0])
            same = f"{sum(count_clean(runs, cleans) for runs in by_goal)} of {len(goals) * len(SEEDS)}"
            table.row(
                precision,
                steps,
                name,
                table.against(100 * lost, 0.3),
                f"{table.against(100 * success, 10)}, `{goal}`",
                same,
            )
    return table.missed


def cost() -> int:
    table = Table("what, mean of 3 seeds", "measured")
    average = [standard(seed, rule="average") for seed in SEEDS]
    for split, most in ((STANDARD["split"], 0.25), ("iid", 0.15)):
        runs = [standard(seed, split=split) for seed in SEEDS]
        if split != "iid":
            table.row("accuracy of `average` with no attack", f"{100 * mean(average, 'accuracy'):.2f}")
            gap = 100 * abs(mean(runs, "accuracy") - mean(average, "accuracy"))
            table.row("points between that and the default", table.against(gap, 0.1))
        extra = mean(runs, "audits") / (STANDARD["steps"] * STANDARD["workers"])
        table.row(f"extra gradients, split {label_of(split)}", table.against(extra, most, digits=3))
    for starts in ((40, 65, 90), (100, 200, 300), (340, 360, 380)):
        turns = [{"name": "sign_flip", "start": start, "count": 1} for start in starts]
        runs = [standard(seed, attack=turns) for seed in SEEDS]
        same = count_clean(runs, [clean(seed) for seed in SEEDS])
        rounds = table.against(1 + mean(runs, "undone_steps") / STANDARD["steps"], 1.6)
        table.row(f"rounds for each step, with liars from {starts}", f"{rounds}; the clean hash {same} times")
    return table.missed


class Paced(nn.Sequential):
    """It sleeps in place of a large model's work, so that two cores can stand for 16 machines."""

    def __init__(self, seconds: float, server_times: float) -> None:
        super().__init__(nn.Flatten(), nn.Linear(784, 24), nn.ReLU(), nn.Linear(24, 10))
        self.seconds, self.server_times = seconds, server_times

    def forward(self, images: Tensor) -> Tensor:
        is_audit = threading.current_thread().name.startswith("ThreadPoolExecutor")
        if self.training:
            time.sleep(self.seconds * (self.server_times if is_audit else 1))
        return super().forward(images)


def slow_server() -> int:
    table = Table("split", "the server's gradient takes", "seconds with f = 0", "verified", "ratio")
    for split in ("iid", STANDARD["split"]):
        job = STANDARD | {"transport": "rpc", "batched": False, "split": split}
        plain = run(job | {"f": 0, "model": {"name": f"{__file__}:Paced", "seconds": 0.1, "server_times": 1}})
        for times in (1, 20):
            verified = run(job | {"model": {"name": f"{__file__}:Paced", "seconds": 0.1, "server_times": times}})
            ratio = table.against(verified["seconds"] / plain["seconds"], 1.25)
            seconds = [f"{each['seconds']:.1f}" for each in (plain, verified)]
            table.row(label_of(split), f"{times} times a worker's", *seconds, ratio)
    return table.missed


if __name__ == "__main__":
    logging.getLogger("quorumsgd").setLevel(logging.ERROR)
    measures = {measure.__name__: measure for measure in (steady, seldom, cost, slow_server)}
    raise SystemExit(sum(measures[name]() for name in sys.argv[1:] or measures))
