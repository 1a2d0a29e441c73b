"""The report's figures. They use no global state of matplotlib, and no label is read as mathematics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure

from quorumsgd.bench.report.table import Number, Table

STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "quorumsgd",
}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")  # distinct to the colour-blind
DASHES = ("-", "--", ":", "-.")
Line = tuple[Sequence[Any], Sequence[float | None]]


@dataclass(frozen=True)
class Shades:
    """Colours for a table's numbers: the darker, the worse."""

    best: float
    worst: float

    @classmethod
    def of(cls, table: Table, sign: int) -> "Shades":
        values = [e.value for row in table.rows for e in row if isinstance(e, Number) and e.value is not None]
        ordered = sorted(values or [0.0], reverse=sign > 0)
        return cls(ordered[0], ordered[-1])

    def colours(self, number: Number) -> tuple[str, str]:
        """Return the background and the text's colour. The scale is finest near the best."""
        if number.value is None:
            return "#e4e4e4", "#444444"
        badness = math.sqrt(abs(number.value - self.best) / (abs(self.worst - self.best) or 1))
        return to_hex(colormaps["OrRd"](0.95 * badness)), "#ffffff" if badness > 0.7 else "#111111"


def heat_map(table: Table, shades: Shades) -> Figure:
    """The table's first column names the rows."""
    columns, rows = len(table.headings) - 1, len(table.rows)
    longest = max(map(len, table.headings[1:]))
    figure = Figure((1.8 + 1.05 * columns, 0.7 + 0.27 * rows + 0.035 * longest), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(table.rows):
        for x, number in enumerate(row[1:]):
            assert isinstance(number, Number)
            back, front = shades.colours(number)
            axes.fill_between([x - 0.5, x + 0.5], y - 0.5, y + 0.5, facecolor=back, edgecolor="white")
            axes.text(x, y, str(number), ha="center", va="center", color=front, fontsize=8)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    slanted: dict[str, Any] = {"rotation": 25, "ha": "left", "rotation_mode": "anchor"} if longest > 16 else {}
    axes.xaxis.tick_top()
    axes.set_xticks(range(columns), table.headings[1:], **slanted)
    axes.set_yticks(range(rows), [str(row[0]) for row in table.rows])
    axes.tick_params(length=0)
    return figure


def panels(lines: Mapping[str, Mapping[str, Line]], x_label: str, y_label: str | None, marker: str = "") -> Figure:
    """Draw a panel for each title, with a line for each name. With a `y_label` they share that axis."""
    columns = min(len(lines), 4 if len(lines) > 6 or len(lines) == 4 else 3)
    rows = math.ceil(len(lines) / columns)
    names = list(dict.fromkeys(name for panel in lines.values() for name in panel))
    figure = Figure(
        (max(5.5, 2.9 * columns), 2.3 * rows + 0.3 + 0.25 * math.ceil(len(names) / 4)), layout="constrained"
    )
    grid, handles = figure.subplots(rows, columns, squeeze=False, sharey=y_label is not None), {}
    for axes, (title, panel) in zip(grid.flat, lines.items(), strict=False):
        for name, (xs, ys) in panel.items():
            dash, colour = divmod(names.index(name), len(COLOURS))
            style: dict[str, Any] = {
                "color": COLOURS[colour],
                "linestyle": DASHES[dash % len(DASHES)],
                "marker": marker or "o" * (len(xs) == 1),
            }
            (handles[name],) = axes.plot(xs, np.array(ys, float), linewidth=1.4, markersize=4, **style)
        axes.set_title(title, fontsize=9, wrap=True)
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.25)
    for axes in grid[:, 0] if y_label else ():
        axes.set_ylabel(y_label)
    for axes in grid.flat[len(lines) :]:
        axes.remove()
    if any(names):  # matplotlib would hide a name that starts with an underscore
        figure.legend(
            handles.values(),
            [f" {name}" for name in handles],
            loc="outside lower center",
            ncols=min(len(names), 2 + columns),
            frameon=False,
        )
    return figure


def suspicion_map(steps: Sequence[int], suspicion: Sequence[Sequence[float | None]], attackers: int) -> Figure:
    values = np.array(suspicion, float).T
    figure = Figure((9, min(8, 1.2 + 0.2 * len(values))), layout="constrained")
    axes, shades = figure.subplots(), colormaps["OrRd"].with_extremes(bad="#cccccc")
    edges = np.arange(len(values) + 1) - 0.5
    mesh = axes.pcolormesh([0, *steps], edges, values, cmap=shades, norm=Normalize(0, 1), rasterized=True)
    ranks = range(0, len(values), math.ceil(len(values) / 30))
    axes.set_yticks(ranks, [f"{rank} (attacks)" if rank < attackers else str(rank) for rank in ranks])
    axes.set(xlabel="step", ylabel="worker", ylim=(edges[-1], edges[0]))
    figure.colorbar(mesh, label="suspicion")
    return figure
