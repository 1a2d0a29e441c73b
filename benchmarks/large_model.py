"""At ResNet-18's size: what a robust rule adds to a step, whether the loss falls, and the server's memory."""

import statistics
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.local_run import ENDLESS, LocalRun, example
from benchmarks.table import Table

RULES, TURNS = ("average", "median", "krum", "flag"), 10
D = 11_000_000


def step_times(table: Table) -> None:
    """The four runs take turns of one step, and a step's time is the sum of its parts, without the pauses."""
    job = example("resnet18", steps=ENDLESS, attack="none", deadline=3600, eval_every=0, checkpoint_every=0)
    with ExitStack() as stack:
        runs, seconds, shares = {}, {rule: [] for rule in RULES}, {}
        for rule in RULES:
            runs[rule] = stack.enter_context(LocalRun(job | {"rule": rule}))
            runs[rule].reach(2)
            runs[rule].process("server", 0).suspend()
        for _ in range(TURNS):
            for rule, run in runs.items():
                run.process("server", 0).resume()
                run.reach(len(run.metrics()) + 2)  # the first of the two holds the pause
                run.process("server", 0).suspend()
                ((before, after),) = pairwise(run.metrics()[-2:])
                seconds[rule].append(after["seconds"] - before["seconds"])
                shares[rule] = statistics.median(record["rule_seconds"] for record in run.metrics())
    for rule in RULES[1:]:
        ratio = statistics.median(own / base for own, base in zip(seconds[rule], seconds["average"], strict=True))
        rule_times = f"{shares[rule] * 1e3:.0f} ms against {shares['average'] * 1e3:.0f} ms"
        step = statistics.median(seconds["average"])
        table.row(
            f"a step with {rule} / with average ({step:.1f} s; the rule takes {rule_times})", table.against(ratio, 1.05)
        )


def short_run(table: Table) -> None:
    with LocalRun(example("resnet18")) as run:
        summary, first = run.summary(), run.metrics()[0]["loss"]
    figures = f"{first:.2f} to {summary['loss']:.2f}; accuracy {summary['accuracy']:.1%}"
    table.row(
        f"loss at step {summary['steps']} / at step 1, with an attacker ({figures})",
        table.against(summary["loss"] / first, 0.5),
    )


def server_memory(table: Table, workers: int) -> None:
    """The peak resident size over rounds, evaluations and checkpoints, less that of a server with a tiny model."""
    peaks = []
    for hidden in (1, D // 75):
        job = {"workers": workers, "f": 1, "rule": "median", "model": {"hidden": hidden}, "batch": 2, "steps": ENDLESS}
        with LocalRun(
            job | {"optimizer": {"lr": 1e-4, "momentum": 0.9}, "checkpoint_every": 3, "eval_every": 0}
        ) as run:
            run.reach(8)
            status = Path(f"/proc/{run.process('server', 0).pid}/status").read_text()
            peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024)
    table.row(
        f"the server's peak memory above idle / (n d 4 bytes), n = {workers}",
        table.against((peaks[1] - peaks[0]) / (workers * D * 4), 2.5),
    )


def main() -> int:
    table = Table("what", "measured")
    for workers in (15, 7):
        server_memory(table, workers)
    step_times(table)
    short_run(table)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
