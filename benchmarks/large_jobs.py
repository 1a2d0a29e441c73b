"""Time and memory of a run with 5,000 workers, and of checking and reporting a grid of 10,000 cells."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.table import Table

CLIENTS = {"data": "fashion_mnist", "model": {"name": "mlp", "hidden": 100}, "workers": 5000, "f": 1000, "batch": 8}
CLIENTS |= {"attack": "sign_flip", "method": {"name": "local_sgd", "fraction": 0.01}, "steps": 300}
CLIENTS |= {"rule": "scaled_caf", "transport": "inprocess", "device": "cpu"}
BASE = {"data": "fashion_mnist", "workers": 15, "steps": 400, "batched": True, "eval_every": 20, "device": "cpu"}
BASE |= {"rule": "scaled_caf"}
VARY = {
    "rule": [
        "scaled_caf",
        "median",
        "krum",
        "average",
        "flame",
        "lasa",
        "foolsgold",
        "arc+caf",
        "nnm+trimmed_mean",
        "flag",
    ],
    "attack": ["none", "alie", "ipm", "backdoor", "dba", "sign_flip", "label_flip", "min_max", "fang", "mimic"],
    "f": [1, 2, 3, 4, 5],
    "split": ["iid", *({"name": "dirichlet", "alpha": alpha} for alpha in (0.1, 0.3, 1))],
    "seed": [1, 2, 3, 4, 5],
}


def command(folder: Path, *arguments: str) -> tuple[float, float]:
    """Return the seconds, and the peak of its largest process in GB."""
    started = time.monotonic()
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "quorumsgd", *arguments], cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((folder / "output.txt").read_text()[-2000:])
    return time.monotonic() - started, usage.ru_maxrss / 1e6


def many_clients(folder: Path, table: Table) -> None:
    for batched in (False, True):
        name, out = f"5,000 workers{', batched' * batched}", f"run-{batched}"
        (folder / "job.yaml").write_text(yaml.safe_dump(CLIENTS | {"batched": batched}))
        first, _ = command(folder, "run", "job.yaml", "--out", f"first-{out}", "--set", "steps=1")
        seconds, peak = command(folder, "run", "job.yaml", "--out", out)
        table.row(f"{name}: a run of 1 step", table.against(first, 30, digits=0), "")
        table.row(f"{name}: {CLIENTS['steps']} steps", f"{seconds:.0f}", table.against(peak, 3, digits=1))


def fill_with_copies(folder: Path) -> None:
    """Running the cells would take hours. So each gets the files of one real run, with or without a backdoor."""
    from quorumsgd.bench.checking import check_cells
    from quorumsgd.bench.grid import read_grid
    from quorumsgd.bench.record import Manifest

    for attack in ("alie", "backdoor"):
        (folder / "job.yaml").write_text(yaml.safe_dump(BASE | {"f": 3, "attack": attack, "transport": "inprocess"}))
        command(folder, "run", "job.yaml", "--out", attack)
    grid, out = read_grid(folder / "grid.yaml"), folder / "grid"
    cells = check_cells(grid, out)
    for cell in cells:
        (out / cell.folder).mkdir(parents=True, exist_ok=True)
        source = folder / ("backdoor" if cell.attack in ("backdoor", "dba") else "alie")
        for name in ("summary.json", "metrics.jsonl", "config.yaml"):
            os.link(source / name, out / cell.folder / name)
    Manifest(grid.name, dict(grid.base), {key: list(each) for key, each in grid.axes.items()}, [], cells).write(out)


def many_cells(folder: Path, table: Table) -> None:
    (folder / "grid.yaml").write_text(json.dumps({"base": BASE, "vary": VARY}))
    seconds, _ = command(folder, "bench", "grid.yaml", "--out", "grid", "--dry-run")
    table.row("10,000 cells: the check", table.against(seconds, 30, digits=0), "")
    fill_with_copies(folder)
    seconds, peak = command(folder, "report", "grid")
    table.row("10,000 cells: the report", f"{seconds:.0f}", table.against(peak, 2, digits=1))


def main() -> int:
    table = Table("job", "seconds", "peak memory, GB")
    with tempfile.TemporaryDirectory() as folder:
        many_clients(Path(folder), table)
        many_cells(Path(folder), table)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
