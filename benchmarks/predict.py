"""What `quorumsgd predict` costs on a table of 20 features, beside a script that does the same with pandas."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas

from benchmarks.table import Table

BLOCK = 10_000
JOB = "{transport: inprocess, workers: 2, steps: 100, data: {name: csv, path: train.csv, label: crop}}"
BY_HAND = """
import json, numpy, pandas, torch
from safetensors.torch import load_file

notes, weights = json.load(open("run/summary.json"))["preprocessing"], load_file("run/model.safetensors")
frame, columns = pandas.read_csv("new.csv"), []
for name in notes["features"]:
    known = notes["categories"].get(name)
    columns += [frame[name] == value for value in known] if known else [frame[name]]
inputs = torch.tensor((numpy.column_stack(columns) - notes["mean"]) / notes["std"]).float()
hidden = (inputs @ weights["1.weight"].T + weights["1.bias"]).relu()
chances = (hidden @ weights["3.weight"].T + weights["3.bias"]).softmax(dim=1).numpy()
names = numpy.array(notes["classes"])[chances.argmax(axis=1)]
pandas.DataFrame(chances, names).to_csv("by_hand.csv")
"""


def cost(folder: Path, *arguments: str) -> tuple[float, float]:
    """Return a Python command's CPU seconds, and its peak memory in MB."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> int:
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(rng.normal(50, 10, (BLOCK, 18)).round(3)).add_prefix("x")
    frame["soil"], frame["region"] = rng.choice(["clay", "sand", "loam"], BLOCK), rng.choice(list("abcdefgh"), BLOCK)
    crops = np.select([frame.x0 > 55, frame.x1 > 52], ["wheat", "rye"], "oats")
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        frame.assign(crop=crops).to_csv(folder / "train.csv", index=False)
        (folder / "job.yaml").write_text(JOB)
        cost(folder, "-m", "quorumsgd", "run", "job.yaml", "--out", "run")
        for rows in (10, 1_000_000):
            with (folder / "new.csv").open("w") as file:
                file.write(frame[:0].to_csv(index=False))
                file.writelines([frame[:rows].to_csv(index=False, header=False)] * max(1, rows // BLOCK))
            own = cost(folder, "-m", "quorumsgd", "predict", "run", "new.csv", "--out", "out.csv", "--device", "cpu")
            figures[rows] = own, cost(folder, "-c", BY_HAND)
    table = Table("rows", "CPU seconds", "by hand", "ratio", "peak MB", "by hand")
    for rows, ((seconds, peak), (plain_seconds, plain_peak)) in figures.items():
        ratio = table.against(seconds / plain_seconds, 2)
        table.row(f"{rows:,}", f"{seconds:.1f}", f"{plain_seconds:.1f}", ratio, f"{peak:.0f}", f"{plain_peak:.0f}")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
