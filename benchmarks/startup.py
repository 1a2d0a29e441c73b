"""What 16 local processes cost on Fashion-MNIST: time to the first finished step, memory, and CPU while idle."""

import subprocess
import sys
import time

from benchmarks.local_run import ENDLESS, LocalRun, example
from benchmarks.table import Table

TRIES, IDLE_SECONDS = 3, 10


def main() -> int:
    imports, starts = [], []
    for attempt in range(TRIES):
        # It exits without Python's clean-up, which is no part of the import.
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch, os; os._exit(0)"], check=True)
        imports.append(time.perf_counter() - started)
        started = time.perf_counter()
        with LocalRun(example("fashion_mnist", steps=ENDLESS)) as run:
            run.reach(1)
            starts.append(time.perf_counter() - started)
            if attempt == TRIES - 1:
                run.reach(250)
                memory = sum(each.memory_full_info().pss for each in (run.launcher, *run.launcher.children()))
                run.process("server", 0).suspend()
                time.sleep(1)
                worker = run.process("worker", 5)
                idle = worker.cpu_percent(IDLE_SECONDS)
    table = Table("what", "measured")
    table.row(
        f"first step done ({min(starts):.1f} s) / `import torch` ({min(imports):.1f} s)",
        table.against(min(starts) / min(imports), 3),
    )
    table.row("proportional set size with the launcher, at step 250, GB", table.against(memory / 1e9, 1.5))
    table.row("an idle worker, % of a core", table.against(idle, 2))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
