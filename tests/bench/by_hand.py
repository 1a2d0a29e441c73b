"""Grids whose files are written by hand, and the tables of their reports."""

import json

from quorumsgd.bench.record import Cell, Manifest


def grid_of(folder, axes, summaries, tuned=(), name="grid"):
    """Write a benchmark by hand. A summary of None is a missing cell."""
    cells = []
    for number, (labels, summary) in enumerate(summaries.items()):
        point = dict(zip(axes, labels, strict=True))
        attack = point.get("attack", "none")
        cells.append(Cell(point, f"cells/{number}", "", point["rule"], attack, 0 if attack == "none" else 2))
        (cell := folder / cells[-1].folder).mkdir(parents=True)
        if summary is not None:
            workers = [{"rank": rank, "suspicion": value} for rank, value in enumerate([0.9, 0.2, 0.7, 0.8, 0.1])]
            (cell / "summary.json").write_text(
                json.dumps({"status": "finished", "steps": 1, "workers": workers} | summary)
            )
            costs = {"rule_seconds": 0.002, "compute_seconds": 0.01, "bytes_sent": 10**6, "bytes_received": 10**6}
            (cell / "metrics.jsonl").write_text(json.dumps({"step": 1, **costs, **summary}) + '\n{"step": 2, "lo')
    values = {key: list(dict.fromkeys(cell.point[key] for cell in cells)) for key in axes}
    manifest = Manifest(name, {}, values, list(tuned), cells)
    manifest.write(folder)
    return manifest


def table(folder, name):
    return [line[2:-2].split(" | ") for line in (folder / f"report/{name}.md").read_text().splitlines()[2:]]
