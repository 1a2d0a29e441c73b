"""Plays many seeded schedules of faults against the real servers and workers, and checks every invariant."""

import argparse
import multiprocessing
import time
from collections import Counter

from benchmarks.table import Table
from quorumsgd.hardware.devices import usable_cores
from tests.simulation.invariants import check, story
from tests.simulation.schedule import draw


def play(seed: int) -> Counter[str]:
    schedule = draw(seed)
    counts = Counter({"faults": len(schedule.faults), "schedules with several servers": "servers" in schedule.keys})
    counts["schedules with more faults than f allows"] = not schedule.is_tolerable
    try:
        counts["starts of a server"] = check(schedule, lambda job: len(job.lives))
    except AssertionError as error:
        print(f"schedule {seed}: {str(error).splitlines()[0]}", flush=True)
        counts["broken"] = 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="play only this one, and tell its story")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        print(check(draw(arguments.seed), story))
        return 0
    started, seeds = time.monotonic(), range(arguments.first, arguments.first + arguments.schedules)
    with multiprocessing.get_context("fork").Pool(len(usable_cores())) as pool:
        counts = sum(pool.imap_unordered(play, seeds, chunksize=10), Counter[str]())
    table = Table("what", "measured")
    table.row("schedules", f"{len(seeds):,}")
    table.row("schedules that break an invariant", table.against(counts.pop("broken", 0), 0, digits=0))
    for name, count in counts.items():
        table.row(name, f"{count:,}")
    table.row("seconds", f"{time.monotonic() - started:.0f}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
