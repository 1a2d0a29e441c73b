"""What a loader saves where decoding a batch of JPEGs takes as long as computing its gradient."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.local_run import ENDLESS, LocalRun, paces
from benchmarks.table import Table
from quorumsgd.config.load import load_config
from quorumsgd.hardware.devices import torch_threads
from quorumsgd.plan.prepare import prepare

IMAGES, FIRST_SIDE = 80, 300


def write_photos(root: Path, side: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(IMAGES):
        (root / str(index % 2)).mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(rng.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        blotches.resize((side, side), Image.Resampling.BICUBIC).save(root / f"{index % 2}/{index}.jpg", quality=90)


def seconds_of(call: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def loading_and_computing(job: dict[str, Any]) -> tuple[float, float]:
    plan = prepare(load_config(job))
    shard = plan.shard(0)
    batches = [shard.batch(0)]
    with torch_threads(1):
        return seconds_of(lambda: shard.batch(0)), seconds_of(lambda: plan.learner.gradient(batches, 0))


def main() -> int:
    with tempfile.TemporaryDirectory() as root:
        data = {"name": "image_folder", "root": root, "size": 64}
        job = {"workers": 1, "data": data, "model": "convnet", "batch": 32, "device": "cpu", "optimizer": {"lr": 1e-3}}
        job |= {"steps": ENDLESS, "eval_every": 0, "checkpoint_every": 0}
        side = FIRST_SIDE
        for _ in range(5):  # the time to decode grows about with the area
            write_photos(Path(root), side)
            loading, computing = loading_and_computing(job)
            if abs(loading / computing - 1) < 0.05:
                break
            side = round(side * (computing / loading) ** 0.5)
        with LocalRun(job | {"loaders": 0}) as serial, LocalRun(job | {"loaders": 1}) as overlapped:
            serial.reach(3), overlapped.reach(3)
            without, with_one = paces([serial, overlapped], steps=30, turns=5)
    table = Table("loading, ms", "computing, ms", "a step, ms", "with `loaders: 1`, ms", "ratio")
    times = (f"{seconds * 1e3:.0f}" for seconds in (loading, computing, without, with_one))
    table.row(*times, table.against(with_one / without, 0.65))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
