"""How a round's time grows from 6 to 60 worker processes, on Fashion-MNIST with arc+caf."""

from contextlib import ExitStack

from benchmarks.local_run import ENDLESS, LocalRun, example, paces
from benchmarks.table import Table

SIZES = (6, 15, 30, 60)


def main() -> int:
    job = example("fashion_mnist", rule="arc+caf", steps=ENDLESS, deadline=600, eval_every=0, checkpoint_every=0)
    with ExitStack() as stack:
        runs = []
        for n in SIZES:
            runs.append(stack.enter_context(LocalRun(job | {"workers": n, "f": n // 5})))
            runs[-1].reach(10)
            runs[-1].process("server", 0).suspend()
        seconds = paces(runs, steps=20, turns=8)
    table = Table("workers", "a round, ms", "for each worker, ms", "time for each worker / that at 6")
    for n, pace in zip(SIZES, seconds, strict=True):
        growth = table.against(pace / n / (seconds[0] / SIZES[0]), 1 if n == SIZES[-1] else None)
        table.row(n, f"{pace * 1e3:.1f}", f"{pace / n * 1e3:.2f}", growth)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
