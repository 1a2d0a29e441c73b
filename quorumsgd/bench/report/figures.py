"""The report's figures of lines. They use no global state of matplotlib, and no label is read as mathematics."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from quorumsgd.bench.report.scales import Span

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
COLOURS += ["#56b4e9", "#777777", "#882255", "#999933", "#332288", "#44aa99", "#aa4499", "#661100"]
DASHES: list[tuple[float, ...]] = [(), (5, 2), (1, 1.3), (5, 1.5, 1, 1.5), (2.5, 1.5), (9, 2), (4, 1, 1, 1, 1, 1)]
DASHES += [(1, 3), (7, 1.5, 3, 1.5), (3, 4), (8, 1, 1, 1), (2, 1, 2, 4), (12, 4), (1, 1, 1, 4)]
MARKERS = "os^Dvx+P*<>pdh"
MOST_LINES, MOST_PANELS, MOST_MARKERS, MOST_TICKS = len(COLOURS), 40, 6, 8
MARGIN = 0.04  # of an axis, at each end


class Line(NamedTuple):
    xs: Sequence[Any]
    ys: Sequence[float | None]
    deviations: Sequence[float | None] | None = None  # drawn as a band

    def ends(self) -> Iterator[float]:
        """Yield the values that an axis must reach: each point, and its band."""
        for y, deviation in zip(self.ys, self.deviations or [0] * len(self.ys), strict=True):
            if y is not None:
                low, high = y - (deviation or 0), y + (deviation or 0)
                yield from (y if low <= 0 < y else low, high)  # no band rules out a logarithmic axis


def span_of(lines: Iterable[Line], is_percent: bool = False, floor: float | None = None) -> Span:
    span = Span.of((end for line in lines for end in line.ends()), is_percent, floor)
    return Span(max(span.low, 0), min(span.high, 100)) if is_percent else span


@dataclass(frozen=True)
class Panels:
    """A panel for each title, with a line for each name.

    With a `y_label` they share their axes and a legend. Without one, each has a quantity of its own, which its title
    names.
    """

    lines: Mapping[str, Mapping[str, Line]]
    x_label: str
    y_label: str | None
    has_markers: bool = True
    order: Sequence[str] = ()  # of the names, so that each has one style in all figures
    span: Span | None = None  # of the shared axis, if other figures share it too
    floors: Mapping[str, float | None] = field(default_factory=dict)  # of unshared axes, by title
    moments: Mapping[str, Sequence[int]] = field(default_factory=dict)  # upright lines in every panel, by name

    @property
    def left_out(self) -> str:
        """Say what is not drawn."""
        counts = ((len(self._names), MOST_LINES, "lines"), (len(self.lines), MOST_PANELS, "panels"))
        text = "".join(
            f" Only the first {most} of {count} {what} are drawn." for count, most, what in counts if count > most
        )
        is_cut = any(self._span_of(title).is_cut for title in self.lines)
        return text + " Values far from the rest run off the axis." * is_cut

    def together(self) -> Figure:
        shown = list(self.lines)[:MOST_PANELS]
        is_four_wide = self.y_label is not None and (len(shown) > 6 or len(shown) == 4)
        columns = min(len(shown), 4 if is_four_wide else 3)
        rows, width = math.ceil(len(shown) / columns), max(5.5, (2.9 if self.y_label else COLUMN) * columns)
        figure = Figure((width, 2.3 * rows), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, sharey=self.y_label is not None)
        handles: dict[str, Line2D] = {}
        for axes, title in zip(grid.flat, shown, strict=False):
            handles |= self._draw(axes, title)
        for axes in grid[:, 0] if self.y_label else ():
            axes.set_ylabel(wrapped(self.y_label or "", 32))
        for axes in grid.flat[len(shown) :]:
            axes.remove()
        in_order = {name: handles[name] for name in (*self._names, *self.moments) if name in handles}
        return _with_legend(figure, in_order)

    def apart(self) -> Iterator[Figure]:
        """Yield each panel as a figure for one column."""
        for title in list(self.lines)[:MOST_PANELS]:
            figure = Figure((COLUMN, 2.2), layout="constrained")
            axes = figure.subplots()
            axes.set_ylabel(wrapped(self.y_label or "", 32))
            yield _with_legend(figure, self._draw(axes, title))

    @cached_property
    def _names(self) -> list[str]:
        if self.y_label is None:
            return []
        return list(self.order or dict.fromkeys(name for panel in self.lines.values() for name in panel))

    @cached_property
    def _every_line(self) -> list[Line]:
        return [line for panel in self.lines.values() for line in panel.values()]

    @cached_property
    def _shared_span(self) -> Span:
        return self.span or span_of(self._every_line, _is_percent(self.y_label or ""))

    def _span_of(self, title: str) -> Span:
        if self.y_label:
            return self._shared_span
        return span_of(self.lines[title].values(), _is_percent(title), self.floors.get(title))

    def _draw(self, axes: Axes, title: str) -> dict[str, Line2D]:
        """Return what belongs in the figure's legend."""
        handles, panel = {}, self.lines[title]
        for place, name in enumerate((self._names or list(panel))[:MOST_LINES]):
            if name in panel:
                handles[name] = self._draw_line(axes, panel[name], place)
        axes.grid(alpha=0.25)
        self._set_x_axis(axes)
        _set_y_range(axes, self._span_of(title))
        if self.y_label:
            axes.set_title(wrapped(title, 42), fontsize=8)
            return handles | self._draw_moments(axes)
        axes.set_ylabel(wrapped(title, 32))
        if all(y is not None and float(y).is_integer() for line in panel.values() for y in line.ys):
            _count_along_y(axes)
        if any(handles):
            style: dict[str, Any] = {"frameon": False, "fontsize": 7, "columnspacing": 1, "borderaxespad": 0}
            ncols = 3 if len(handles) == 3 and len("".join(handles)) < 28 else 2
            axes.legend(handles.values(), handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=ncols, **style)
        return self._draw_moments(axes)

    def _set_x_axis(self, axes: Axes) -> None:
        axes.set_xlabel(self.x_label)
        labels = [x for line in self._every_line[:1] for x in line.xs if isinstance(x, str)]
        if labels:
            places = range(0, len(labels), math.ceil(len(labels) / MOST_TICKS))
            axes.set_xticks(places, [wrapped(labels[place], max(6, 44 // len(places))) for place in places])
            axes.set_xlim(-0.25, len(labels) - 0.75)
            return
        last = max(itertools.chain([1], *self.moments.values(), *(line.xs[-1:] for line in self._every_line)))
        axes.set_xlim(0, (1 + MARGIN) * last)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))

    def _draw_moments(self, axes: Axes) -> dict[str, Line2D]:
        handles = {}
        for place, (name, steps) in enumerate(self.moments.items(), 1):
            for step in steps:
                handles[name] = axes.axvline(step, color="#555555", linewidth=0.7, dashes=DASHES[place], zorder=1)
        return handles

    def _draw_line(self, axes: Axes, line: Line, place: int) -> Line2D:
        xs = np.array([number if isinstance(x, str) else x for number, x in enumerate(line.xs)], float)
        ys, every = np.array(line.ys, float), math.ceil(len(xs) / MOST_MARKERS) or 1
        if line.deviations is not None:
            spread = np.array(line.deviations, float)
            band = np.array([ys - spread, ys + spread])
            low, high = band.clip(0, 100) if _is_percent(self.y_label or "") else band
            axes.fill_between(xs, low, high, color=COLOURS[place], alpha=0.15, linewidth=0)
        is_alone = np.isfinite(ys) & np.isnan(np.append(ys[1:], np.nan)) & np.isnan(np.append(np.nan, ys[:-1]))
        is_marked = is_alone | self.has_markers & (np.arange(len(xs)) % every == place % every)
        style: dict[str, Any] = {"color": COLOURS[place], "dashes": DASHES[place], "markerfacecolor": "none"}
        style |= {"marker": MARKERS[place] if is_marked.any() else "", "markevery": is_marked.tolist()}
        return axes.plot(xs, ys, linewidth=1.1, markersize=4, markeredgewidth=0.8, **style)[0]


def _is_percent(label: str) -> bool:
    return label.endswith("%")


def _set_y_range(axes: Axes, span: Span) -> None:
    if span.is_log:
        margin = (span.high / span.low) ** MARGIN
        axes.set_yscale("log")
        axes.set_ylim(span.low / margin, span.high * margin)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")  # the usual labels are mathematics
        axes.minorticks_off()
        return
    margin = MARGIN * (span.high - span.low) or MARGIN * abs(span.high) or 1
    axes.set_ylim(span.low - margin, span.high + margin)
    axes.ticklabel_format(axis="y", useOffset=False)


def _count_along_y(axes: Axes) -> None:
    top = max(1, axes.get_ylim()[1])
    axes.set_yscale("linear")
    axes.set_ylim(-MARGIN * top, top)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))


def _with_legend(figure: Figure, handles: Mapping[str, Line2D]) -> Figure:
    """Add it below, and make the figure taller by as much."""
    if not any(handles):
        return figure
    labels = [" " + wrapped(name, 42) for name in handles]  # matplotlib would hide a name that starts with "_"
    size = 7 if len(labels) <= 8 or figure.get_figwidth() > COLUMN else 6  # or the legend would outgrow its panel
    counts = range(len(labels), 1, -1)
    fitting = (count for count in counts if size / 7 * _legend_width(labels, count) <= figure.get_figwidth())
    columns = next(fitting, 1)
    text_lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.0215 * size * text_lines)
    layout: dict[str, Any] = {"ncols": columns, "handlelength": 3.2, "handletextpad": 0.2, "columnspacing": 1}
    figure.legend(handles.values(), labels, loc="outside lower center", frameon=False, fontsize=size, **layout)
    return figure


def _legend_width(labels: Sequence[str], columns: int) -> float:
    """In inches, at 7 points. Each column is as wide as its own longest label."""
    return sum(0.42 + 0.056 * longest_line(column.tolist()) for column in np.array_split(np.array(labels), columns))


def wrapped(text: str, width: int) -> str:
    """Matplotlib's own wrapping reads dollar signs as mathematics."""
    return textwrap.fill(text.replace("+", "+ ") if len(text) > width else text, width, max_lines=4, placeholder="…")


def longest_line(texts: Sequence[str]) -> int:
    return max(len(line) for text in texts for line in text.split("\n"))
