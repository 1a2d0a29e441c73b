"""Plays many seeded schedules of faults against the real servers and workers, and checks every invariant."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter

from benchmarks.table import Table
from quorumsgd.hardware.devices import usable_cores
from tests.commands import events
from tests.simulation.invariants import check, story
from tests.simulation.job import SimulatedJob
from tests.simulation.schedule import draw


def what_happened(job: SimulatedJob) -> Counter[str]:
    counts = Counter({"starts of a server": len(job.lives)})
    if job.schedule.is_pooled and job.config.servers == 1:
        has_had_lies = any(played.liars for played in job.rounds.played[0])
        keeps_lies = any(played.liars for played in job.rounds.kept(0))
        counts["rollbacks"] = len(events(job.out, "undone"))
        counts["lone servers that used a lie, and ended with the clean model"] = has_had_lies and not keeps_lies
        counts["lone servers that kept a lie, as the invariants allow"] = keeps_lies
    return counts


def play(seed: int) -> Counter[str]:
    schedule = draw(seed)
    counts = Counter({"faults": len(schedule.faults), "schedules with several servers": "servers" in schedule.keys})
    counts["schedules with pooled shards"] = schedule.is_pooled
    counts["schedules with a vote"] = schedule.is_voted
    counts["schedules with more faults than the job must outlast"] = not schedule.is_tolerable
    try:
        counts += check(schedule, what_happened)
    except AssertionError as error:
        print(f"schedule {seed}: {str(error).splitlines()[0]}", flush=True)
        counts["broken"] = 1
    return counts


def warm_up() -> None:
    """Import all that a job needs, and spare the garbage collector from going through that again and again."""
    play(0)
    gc.freeze()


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
    counts = Counter[str]()
    with multiprocessing.get_context("fork").Pool(len(usable_cores()), initializer=warm_up) as pool:
        for played, more in enumerate(pool.imap(play, seeds, chunksize=10), start=1):
            counts += more
            if played % 250 == 0:
                print(f"{played:,} played, {counts['broken']} broken", file=sys.stderr, flush=True)
    table = Table("what", "measured")
    table.row("schedules", f"{len(seeds):,}")
    table.row("schedules that break an invariant", table.against(counts.pop("broken", 0), 0, digits=0))
    for name, count in counts.items():
        table.row(name, f"{count:,}")
    table.row("seconds", f"{time.monotonic() - started:.0f}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
