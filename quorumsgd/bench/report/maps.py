"""The figures that show numbers as colours: a table's heat map, and the workers over time."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from quorumsgd.bench.report.figures import COLUMN, longest_line, wrapped
from quorumsgd.bench.report.scales import LIGHT_TO_DARK, Shades
from quorumsgd.bench.report.table import Number, Table

LETTER, TEXT_LINE = 0.058, 0.115  # inches, at 7 points
BAR_HEIGHT, BAR_LENGTH = 0.08, 2.0  # inches
SLANT = 45  # degrees, of headings that are wider than their columns


def heat_map(table: Table, shades: Shades) -> Figure:
    """The table's first column names the rows."""
    numbers = [[entry for entry in row if isinstance(entry, Number)] for row in table.rows]
    every = [number for row in numbers for number in row]
    columns, names = len(table.headings) - 1, [wrapped(str(row[0]), 24) for row in table.rows]
    names_width = 0.2 + LETTER * longest_line(names)
    least_column = max(0.36, 0.06 + LETTER * max(len(_text_of(number)) for number in every))
    width = max(COLUMN, names_width + least_column * columns)
    headings, slant = _headings(table.headings[1:], (width - names_width) / columns)
    text_lines = max(1 + any(number.success is not None for number in every), *map(_line_count, names))
    key = wrapped(_key_to(every), int((width - names_width) / LETTER))
    above = 0.75 * LETTER * longest_line(headings) if slant else TEXT_LINE * max(map(_line_count, headings))
    below = 0.62 + TEXT_LINE * _line_count(key)
    figure = Figure((width, above + (0.07 + TEXT_LINE * text_lines) * len(names) + below), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(numbers):
        for x, number in enumerate(row):
            _draw_cell(axes, x, y, number, shades)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(len(names) - 0.5, -0.5), frame_on=False)
    axes.set_xlabel(key, fontsize=6.5)
    axes.xaxis.tick_top()
    axes.set_xticks(range(columns), headings, rotation=slant, ha="left" if slant else "center", fontsize=7)
    for heading in axes.get_xticklabels() if slant else ():
        heading.set_rotation_mode("anchor")
    axes.set_yticks(range(len(names)), names, fontsize=7)
    axes.tick_params(length=0)
    _add_bar(figure, axes, shades, width - names_width)
    return figure


def worker_map(
    name: str, steps: Sequence[int], scores: Sequence[Sequence[float | None]], attackers: int, width: float = 9
) -> Figure:
    values = np.array(scores, float).T
    height = min(1.3 * width, 8, 0.9 + 0.17 * len(values))
    figure = Figure((width, height), layout="constrained")
    axes, shades = figure.subplots(), LIGHT_TO_DARK.with_extremes(bad=(0, 0, 0, 0))
    axes.patch.set(hatch="////", edgecolor="#888888")  # grey would pass for a score in print
    edges = np.arange(len(values) + 1) - 0.5
    mesh = axes.pcolormesh([0, *steps], edges, values, cmap=shades, norm=Normalize(0, 1), rasterized=True)
    ranks = range(0, len(values), math.ceil(len(values) / (6 * height)))
    axes.set_yticks(ranks, [f"{rank} (attacks)" if rank < attackers else str(rank) for rank in ranks])
    axes.set(xlabel="step", ylabel="worker", ylim=(edges[-1], edges[0]))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    figure.colorbar(mesh, label=name, pad=0.02)
    return figure


def _headings(texts: Sequence[str], column_width: float) -> tuple[list[str], int]:
    """Return them level if each word fits its column, and else on a slant."""
    letters = int(column_width / LETTER)
    if all(len(text) <= 3 * letters and max(map(len, text.split()), default=0) <= letters for text in texts):
        return [wrapped(text, letters) for text in texts], 0
    return [wrapped(text, 28) for text in texts], SLANT


def _draw_cell(axes: Axes, x: int, y: int, number: Number, shades: Shades) -> None:
    back, front = shades.colours(number)
    axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=back, edgecolor="white", in_layout=False))
    write = partial(axes.text, x, ha="center", va="center", color=front, fontsize=6.5, in_layout=False)
    shift = 0 if number.success is None else 0.2
    write(y - shift, _text_of(number), weight="bold" if number.is_best else "normal")
    if number.success is not None:
        write(y + shift, f"({number.success:.0f}%)")


def _text_of(number: Number) -> str:
    if number.value is None:
        return "†" if number.absent == "diverged" else "–"
    return number.mean_text


def _key_to(numbers: Sequence[Number]) -> str:
    """Explain the marks that occur, since the figure goes into a paper without the page's caption."""
    texts = list(map(_text_of, numbers))
    absences = sorted({number.absent for number in numbers if _text_of(number) == "–"} - {"", "none"})
    meanings = {
        "( ) attack success": any(number.success is not None for number in numbers),
        "† diverged": any("†" in text for text in texts),
        "* incomplete": any("*" in text for text in texts),
        f"– {' or '.join(absences) or 'no value'}": "–" in texts,
    }
    return ";  ".join(meaning for meaning, occurs in meanings.items() if occurs)


def _add_bar(figure: Figure, axes: Axes, shades: Shades, room: float) -> None:
    colours = ScalarMappable(Normalize(0, 1), LinearSegmentedColormap.from_list("shades", shades.gradient()))
    length, ticks = min(BAR_LENGTH, 0.9 * room), shades.ticks()
    shrink, aspect, pad = length / room, length / BAR_HEIGHT, BAR_HEIGHT / figure.get_figheight()
    bar = figure.colorbar(colours, ax=axes, location="bottom", shrink=shrink, aspect=aspect, pad=pad, fraction=0.5)
    bar.set_ticks(list(ticks), labels=list(ticks.values()), fontsize=6.5)
    bar.set_label(wrapped(shades.legend, int(room / LETTER)), fontsize=7)
    bar.ax.tick_params(length=2)
    bar.ax.spines["outline"].set_linewidth(0.4)


def _line_count(text: str) -> int:
    return len(text.splitlines())
