"""Draws the README's picture: test accuracy over the steps of the standard test, with and without attackers."""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.table import Table
from benchmarks.verified import STANDARD
from quorumsgd import run
from quorumsgd.record.json_lines import read_lines

JOB = STANDARD | {"seed": 1, "eval_every": 5}
ATTACK = {"attack": "reverse"}


class Curve(NamedTuple):
    label: str
    keys: dict[str, Any]
    style: dict[str, Any]


# The first line is wide and pale, so that it still shows under the default's, which covers it exactly.
CURVES = (
    Curve("no attack", {"f": 0}, {"color": "#c4c4c4", "linewidth": 7}),
    Curve("under attack: the default defence", ATTACK, {"color": "#0072b2"}),
    Curve("under attack: the median, a robust rule", ATTACK | {"rule": "median"}, {"color": "#e69f00"}),
    Curve("under attack: the plain average", ATTACK | {"rule": "average"}, {"color": "#b2182b", "linestyle": "--"}),
)


def train(keys: dict[str, Any]) -> tuple[dict[int, float], dict[str, Any]]:
    """Return the test accuracy at each step that has one, and the run's summary."""
    with tempfile.TemporaryDirectory() as folder:
        summary = run(JOB | keys, folder)
        lines = read_lines(Path(folder, "metrics.jsonl"))
    return {line["step"]: line["accuracy"] for line in lines if "accuracy" in line}, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/under-attack.png"))
    path = parser.parse_args().plot

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    table = Table("run", "last step", "test accuracy", "model_sha256")
    for curve in CURVES:
        accuracies, summary = train(curve.keys)
        last_step = max(accuracies)
        table.row(curve.label, last_step, f"{accuracies[last_step]:.1%}", summary["model_sha256"][:12])
        axes.plot(list(accuracies), list(accuracies.values()), label=curve.label, **curve.style)
        if summary["status"] == "diverged":
            end = last_step, accuracies[last_step]
            axes.plot(*end, marker="x", color=curve.style["color"])
            axes.annotate("diverged", end, xytext=(8, -3), textcoords="offset points", color=curve.style["color"])

    axes.set_title(f"Fashion-MNIST: {JOB['f']} of {JOB['workers']} workers send their gradient times \N{MINUS SIGN}10")
    axes.set(xlabel="step", ylabel="test accuracy", xlim=(0, JOB["steps"]), ylim=(0, 0.9))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", framealpha=1, edgecolor="white")
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    main()
