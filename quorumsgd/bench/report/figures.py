"""The report's figures. They use no global state of matplotlib, and no label is read as mathematics."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from quorumsgd.bench.report.table import Number, Table

STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "quorumsgd",
}
COLUMN = 3.3  # inches, in a paper of two columns
# The colours are distinct to the colour-blind. In grey, each line has its own dashes and marker.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#e69f00"]
COLOURS += ["#56b4e9", "#777777", "#882255", "#999933", "#332288", "#44aa99"]
DASHES: list[tuple[float, ...]] = [(), (5, 2), (1, 1.3), (5, 1.5, 1, 1.5), (2.5, 1.5), (9, 2), (4, 1, 1, 1, 1, 1)]
DASHES += [(1, 3), (7, 1.5, 3, 1.5), (3, 4), (8, 1, 1, 1), (2, 1, 2, 4)]
MARKERS = "os^Dvx+P*<>p"
MOST_LINES, MOST_PANELS, MOST_MARKERS, MOST_TICKS = len(COLOURS), 40, 6, 8


class Line(NamedTuple):
    xs: Sequence[Any]
    ys: Sequence[float | None]
    deviations: Sequence[float | None] | None = None  # drawn as a band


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
        if number.value is not None:
            badness = math.sqrt(abs(number.value - self.best) / (abs(self.worst - self.best) or 1))
        elif number.absent == "diverged":
            badness = 1
        else:
            return "#e4e4e4", "#444444"
        return to_hex(colormaps["OrRd"](0.95 * badness)), "#ffffff" if badness > 0.7 else "#111111"


def heat_map(table: Table, shades: Shades) -> Figure:
    """The table's first column names the rows."""
    columns, rows = len(table.headings) - 1, len(table.rows)
    names, headings = [_wrapped(str(row[0]), 24) for row in table.rows], [_wrapped(h, 20) for h in table.headings[1:]]
    has_success = any(isinstance(entry, Number) and entry.success is not None for row in table.rows for entry in row)
    row_height = 0.06 + 0.115 * max(1 + has_success, *(name.count("\n") + 1 for name in names))
    width = max(COLUMN, 0.3 + 0.06 * _longest_line(names) + 0.4 * columns)
    figure = Figure(
        (width, 0.3 + 0.15 * has_success + row_height * rows + 0.06 * _longest_line(headings)), layout="constrained"
    )
    axes = figure.subplots()
    for y, row in enumerate(table.rows):
        for x, number in enumerate(row[1:]):
            assert isinstance(number, Number)
            back, front = shades.colours(number)
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=back, edgecolor="white", in_layout=False))
            write = partial(axes.text, x, ha="center", va="center", color=front, fontsize=6.5, in_layout=False)
            mark = "†" if number.absent == "diverged" else "–"
            text = mark if number.value is None else number.mean_text
            shift = 0 if number.success is None else 0.2
            write(y - shift, text, weight="bold" if number.is_best else "normal")
            if number.success is not None:
                write(y + shift, f"({number.success:.0f}%)")
    axes.set_xlabel("in brackets: attack success" * has_success, fontsize=7)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    axes.xaxis.tick_top()
    axes.set_xticks(range(columns), headings, rotation=0 if _longest_line(headings) < 8 else 90, fontsize=7)
    axes.set_yticks(range(rows), names, fontsize=7)
    axes.tick_params(length=0)
    return figure


@dataclass(frozen=True)
class Panels:
    """A panel for each title, with a line for each name. With a `y_label` they share that axis."""

    lines: Mapping[str, Mapping[str, Line]]
    x_label: str
    y_label: str | None
    has_markers: bool = True
    order: Sequence[str] = ()  # of the names, so that each has one style in all figures

    @property
    def left_out(self) -> str:
        """Say what is not drawn."""
        counts = ((len(self._names), MOST_LINES, "lines"), (len(self.lines), MOST_PANELS, "panels"))
        return "".join(
            f" Only the first {most} of {count} {what} are drawn." for count, most, what in counts if count > most
        )

    def together(self) -> Figure:
        shown = list(self.lines)[:MOST_PANELS]
        columns = min(len(shown), 4 if len(shown) > 6 or len(shown) == 4 else 3)
        rows, width = math.ceil(len(shown) / columns), max(5.5, 2.9 * columns)
        figure = Figure((width, 2.3 * rows), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, sharey=self.y_label is not None)
        handles: dict[str, Line2D] = {}
        for axes, title in zip(grid.flat, shown, strict=False):
            handles |= self._draw(axes, title)
        for axes in grid[:, 0] if self.y_label else ():
            axes.set_ylabel(self.y_label)
        for axes in grid.flat[len(shown) :]:
            axes.remove()
        return _with_legend(figure, handles)

    def apart(self) -> Iterator[Figure]:
        """Yield each panel as a figure for one column."""
        for title in list(self.lines)[:MOST_PANELS]:
            figure = Figure((COLUMN, 2.2), layout="constrained")
            axes = figure.subplots()
            axes.set_ylabel(self.y_label or "")
            yield _with_legend(figure, self._draw(axes, title))

    @cached_property
    def _names(self) -> list[str]:
        return list(self.order or dict.fromkeys(name for panel in self.lines.values() for name in panel))

    def _draw(self, axes: Axes, title: str) -> dict[str, Line2D]:
        handles, panel = {}, self.lines[title]
        drawn = self._names[:MOST_LINES] if self.y_label else self._names  # unlike panels have unlike lines
        for place, name in enumerate(drawn):
            if name in panel:
                handles[name] = self._draw_line(axes, panel[name], place % MOST_LINES)
        axes.set_title(_wrapped(title, 42), fontsize=8)
        axes.set_xlabel(self.x_label)
        axes.grid(alpha=0.25)
        if labels := [x for line in list(panel.values())[:1] for x in line.xs if isinstance(x, str)]:
            places = range(0, len(labels), math.ceil(len(labels) / MOST_TICKS))
            axes.set_xticks(places, [_wrapped(labels[place], max(6, 44 // len(places))) for place in places])
        return handles

    def _draw_line(self, axes: Axes, line: Line, place: int) -> Line2D:
        xs = np.array([number if isinstance(x, str) else x for number, x in enumerate(line.xs)], float)
        ys, every = np.array(line.ys, float), math.ceil(len(xs) / MOST_MARKERS) or 1
        if line.deviations is not None:
            spread = np.array(line.deviations, float)
            band = np.array([ys - spread, ys + spread])
            low, high = band.clip(0, 100) if (self.y_label or "").endswith("%") else band
            axes.fill_between(xs, low, high, color=COLOURS[place], alpha=0.15, linewidth=0)
        is_alone = np.isfinite(ys) & np.isnan(np.append(ys[1:], np.nan)) & np.isnan(np.append(np.nan, ys[:-1]))
        is_marked = is_alone | self.has_markers & (np.arange(len(xs)) % every == place % every)
        style: dict[str, Any] = {"color": COLOURS[place], "dashes": DASHES[place], "markerfacecolor": "none"}
        style |= {"marker": MARKERS[place] if is_marked.any() else "", "markevery": is_marked.tolist()}
        return axes.plot(xs, ys, linewidth=1.1, markersize=4, markeredgewidth=0.8, **style)[0]


def _with_legend(figure: Figure, handles: Mapping[str, Line2D]) -> Figure:
    """Add it below, and make the figure taller by as much."""
    if not any(handles):
        return figure
    labels = [" " + _wrapped(name, 42) for name in handles]  # matplotlib would hide a name that starts with "_"
    columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.62 + 0.058 * _longest_line(labels)))))
    text_lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.15 * text_lines)
    layout: dict[str, Any] = {"ncols": columns, "handlelength": 3.6, "handletextpad": 0.2, "columnspacing": 1}
    figure.legend(handles.values(), labels, loc="outside lower center", frameon=False, fontsize=7, **layout)
    return figure


def _wrapped(text: str, width: int) -> str:
    """Matplotlib's own wrapping reads dollar signs as mathematics."""
    return textwrap.fill(text.replace("+", "+ ") if len(text) > width else text, width, max_lines=4, placeholder="…")


def _longest_line(texts: Sequence[str]) -> int:
    return max(len(line) for text in texts for line in text.split("\n"))


def worker_map(
    name: str, steps: Sequence[int], scores: Sequence[Sequence[float | None]], attackers: int, width: float = 9
) -> Figure:
    values = np.array(scores, float).T
    figure = Figure((width, min(1.3 * width, 8, 1.2 + 0.2 * len(values))), layout="constrained")
    axes, shades = figure.subplots(), colormaps["OrRd"].with_extremes(bad="#cccccc")
    edges = np.arange(len(values) + 1) - 0.5
    mesh = axes.pcolormesh([0, *steps], edges, values, cmap=shades, norm=Normalize(0, 1), rasterized=True)
    ranks = range(0, len(values), math.ceil(len(values) / 30))
    axes.set_yticks(ranks, [f"{rank} (attacks)" if rank < attackers else str(rank) for rank in ranks])
    axes.set(xlabel="step", ylabel="worker", ylim=(edges[-1], edges[0]))
    figure.colorbar(mesh, label=name)
    return figure
