"""The little that a grid's report needs of a cell's `metrics.jsonl`. The lines of all cells would not fit in memory."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quorumsgd.record.json_lines import METRICS, records_in

MOST_POINTS = 100  # of a curve
TIMED_ROUNDS = 50
STAGES = tuple(f"{stage}_seconds" for stage in ("compute", "transfer", "rule", "update"))
COSTS = {
    "rule, ms": (1e3, ("rule_seconds",)),
    "whole round, ms": (1e3, STAGES),
    "traffic, MB": (1e-6, ("bytes_sent", "bytes_received")),
}


@dataclass(frozen=True)
class Course:
    curves: dict[str, dict[int, float | None]] = field(default_factory=dict)  # by score and step
    costs: dict[str, float] = field(default_factory=dict)


def read_course(folder: Path, scores: Sequence[str], wanted_steps: Sequence[int]) -> Course:
    """A long curve is thinned, but keeps its last step and the wanted ones."""
    try:
        lines = (folder / METRICS).read_bytes().splitlines()
    except OSError:
        return Course()
    mark = json.dumps(scores[0]).encode()
    evaluated = records_in(line for line in lines if mark in line)
    kept = [
        *evaluated[:: -math.ceil(len(evaluated) / MOST_POINTS) or 1],
        *(r for r in evaluated if r["step"] in wanted_steps),
    ]
    timed = records_in(lines[:: math.ceil(len(lines) / TIMED_ROUNDS) or 1])
    return Course(
        {name: {record["step"]: record[name] for record in kept if name in record} for name in scores},
        {
            heading: factor * statistics.median(sum(record.get(name, 0) for name in names) for record in timed)
            for heading, (factor, names) in (COSTS if timed else {}).items()
        },
    )
