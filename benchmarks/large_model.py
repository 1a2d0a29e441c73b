"""At ResNet-18's size: what a robust rule adds to a step, whether the loss falls, and the server's memory."""

import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks.local_run import ENDLESS, LocalRun, example, paces
from benchmarks.table import Table

RULES = ("average", "median", "krum", "flag")
WIDTH = 3280
D = 65 * WIDTH + (WIDTH + 1) * (WIDTH + 10)  # 11.0M, for two hidden layers on the digits


def step_times(table: Table) -> None:
    job = example("resnet18", steps=ENDLESS, attack="none", deadline=3600, eval_every=0, checkpoint_every=0)
    with ExitStack() as stack:
        runs = []
        for rule in RULES:
            runs.append(stack.enter_context(LocalRun(job | {"rule": rule})))
            runs[-1].reach(2)
            runs[-1].process("server", 0).suspend()
        seconds = paces(runs, steps=3, turns=8)
        in_rule = [statistics.median(record["rule_seconds"] for record in run.metrics()) * 1e3 for run in runs]
    for rule, pace, own in list(zip(RULES, seconds, in_rule, strict=True))[1:]:
        parts = f"{seconds[0]:.1f} s; the rule takes {own:.0f} ms against {in_rule[0]:.0f} ms"
        table.row(f"a step with {rule} / with average ({parts})", table.against(pace / seconds[0], 1.05))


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
    for hidden in (1, [WIDTH, WIDTH]):
        job = {"workers": workers, "f": 1, "rule": "median", "model": {"hidden": hidden}, "batch": 2, "steps": ENDLESS}
        with LocalRun(
            job | {"optimizer": {"lr": 1e-4, "momentum": 0.9}, "checkpoint_every": 3, "eval_every": 3}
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
