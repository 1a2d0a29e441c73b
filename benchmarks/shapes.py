"""The rules on many rows, in half precision, on lists and on a busy host, each as a ratio to a rival in the same run.

All contenders take turns on one thread, and each keeps its best time.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.rules import Call, best_seconds, in_reads, matrix
from benchmarks.table import Table
from quorumsgd import Aggregator, aggregate

SORTS = ("median", "trimmed_mean", "meamed", "phocas")
COMMON = ("average", "median", "trimmed_mean", "multi_krum", "geometric_median", "scaled_caf")


def ratio(call: Call, rival: Call) -> float:
    call(), rival()  # compile first
    seconds = best_seconds({("quorumsgd", 0): call, ("rival", 0): rival}, "cpu", turns=6)
    return seconds["quorumsgd", 0] / seconds["rival", 0]


def ours(rule: str, rows: Tensor | list[Tensor]) -> Call:
    return partial(aggregate, rows, rule, len(rows) // 5)


def attacked(n: int, d: int) -> Tensor:
    return matrix(n, d, n // 5)


def many_rows() -> int:
    table = Table("times torch.median", *SORTS)
    for n, d in ((50, 1000), (50, 40_000), (129, 7000), (200, 10_000), (500, 1000), (1300, 3000), (5000, 700)):
        x = attacked(n, d)
        table.row(f"{n} x {d}", *(table.against(ratio(ours(rule, x), partial(x.median, 0)), 0.5) for rule in SORTS))
    return table.missed


def short_rows() -> int:
    table = Table("scaled_caf, times torch.median", "attacked", "all honest")
    for n, d in ((200, 1000), (500, 300), (500, 1000), (500, 3000), (500, 10_000), (1000, 3000)):
        ratios = [ratio(ours("scaled_caf", x), partial(x.median, 0)) for x in (attacked(n, d), matrix(n, d, 0))]
        table.row(f"{n} x {d}", *(table.against(each, 3, digits=1) for each in ratios))
    return table.missed


def half_precision() -> int:
    table = Table("bfloat16, times float32", *COMMON)
    for n, d in ((15, 1_000_000), (7, 3_000_000), (60, 300_000), (25, 20_000)):
        half, full = attacked(n, d).bfloat16(), attacked(n, d)
        table.row(f"{n} x {d}", *(table.against(ratio(ours(rule, half), ours(rule, full)), 1) for rule in COMMON))
    return table.missed


def lists() -> int:
    table = Table("a list of rows, times a matrix", "median", "scaled_caf")
    for n, d in ((15, 1_000_000), (100, 10_000)):
        x = attacked(n, d)
        table.row(f"{n} x {d}", *(f"{ratio(ours(r, list(x)), ours(r, x)):.1f}" for r in ("median", "scaled_caf")))
    return table.missed


def whole_rows() -> int:
    targets = {"lasa": 15, "foolsgold": 8}
    table = Table("reads", *targets)
    for n, d in ((15, 1_000_000), (60, 1_000_000), (9, 3_000_001)):
        x = attacked(n, d)
        calls: dict[object, Call] = {("quorumsgd", rule): partial(Aggregator(rule, n // 5), x) for rule in targets}
        for call in [*calls.values()] * 3:  # a rule has no state to read in its first round, and its memory is new
            call()
        reads, _ = in_reads(x, calls, turns=6)
        table.row(f"{n} x {d}", *(table.against(reads["quorumsgd", r], most, digits=1) for r, most in targets.items()))
    return table.missed


@contextmanager
def one_free_core() -> Iterator[None]:
    """Make all threads of this process share a core, as they do on a busy host."""
    cores, threads = os.sched_getaffinity(0), [thread.id for thread in psutil.Process().threads()]
    for thread in threads:
        os.sched_setaffinity(thread, {min(cores)})
    try:
        yield
    finally:
        for thread in threads:
            os.sched_setaffinity(thread, cores)


def busy_host() -> int:
    def seconds(call: Call, blas_threads: int) -> float:
        with threadpool_limits(blas_threads, "blas"), one_free_core():
            return best_seconds({("quorumsgd", 0): call}, "cpu", turns=10)["quorumsgd", 0]

    rules = ("scaled_caf", "flag", "geometric_median", "reputation", "nnm+multi_krum")
    table = Table("two BLAS threads on one core, times one", *rules)
    for n in (100, 170):
        calls = [ours(rule, attacked(n, 10_000)) for rule in rules]
        table.row(n, *(table.against(seconds(call, 2) / seconds(call, 1), 1.5, digits=1) for call in calls))
    return table.missed


def main() -> int:
    parts = {part.__name__: part for part in (many_rows, short_rows, half_precision, lists, whole_rows, busy_host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    torch.set_num_threads(1)
    return sum(parts[name]() for name in parser.parse_args().only)


if __name__ == "__main__":
    raise SystemExit(main())
