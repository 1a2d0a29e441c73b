"""Where a table starts below its titles, what parts its cells, and whether its first row is a header."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from quorumsgd.data.cells import MISSING, folded, is_number
from quorumsgd.data.table_blanks import BLANKS, TABS, cells_between, kind_of_blanks
from quorumsgd.errors import InputError, shown, suggest

DELIMITERS = ";|,"  # a tie goes to blanks and then to the first, since a comma may be a decimal mark
MOST_TITLE_ROWS = 50


class Row(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    is_title: bool = False  # as far as its number of words tells, in a table between blanks

    @property
    def width(self) -> int:
        return max(index for index, cell in enumerate(self.cells, 1) if cell)

    def holds(self, name: str) -> bool:
        return folded(name) in map(folded, self.cells)


class TableStart(NamedTuple):
    line: int
    delimiter: str
    header: list[str]  # without one, the columns' positions
    has_header: bool


def position_of(name: str, width: int) -> int | None:
    """Read a column's position, which counts from 0, or back from -1."""
    if not re.fullmatch(r"-?[0-9]{1,9}", name.strip()) or not -width <= int(name) < width:
        return None
    return int(name) % width


def table_start(lines: list[str], path: Path, label: str, has_header: bool | None) -> TableStart:
    tops = _tops(lines, path)
    named = [row for top in tops for row in top if row.holds(label)]
    if named and has_header is not False and not is_number(label):
        header = max(named, key=_likeness_to_header)
        return TableStart(header.line, header.delimiter, header.cells, True)
    first, *rest = rows = _widest_table(tops)
    titles = [row for row in tops[0] if row.is_title]
    if has_header and first.delimiter == BLANKS and titles and any(map(is_number, first.cells)):
        first = titles[-1]  # a header of another width is refused, and no sample takes its place
    width = max(row.width for row in rows)
    is_position = position_of(label, width) is not None
    if has_header is None:
        has_header = _is_header(first, rest, label, path) if is_position else first.holds(label)
    if not is_position and not (has_header and first.holds(label)):
        by_position = f"give the label's position, from 0 to {width - 1}"
        advice = f"{suggest(label, first.cells[:200])} Or {by_position}."
        advice = f"It seems to have no header, so {by_position}." if any(map(is_number, first.cells)) else advice
        raise InputError(f"data.label: no header row of {path} has the column {shown(label)}. {advice}")
    names = first.cells if has_header else list(map(str, range(width)))
    return TableStart(first.line, first.delimiter, names, has_header)


def start_at_names(lines: list[str], path: Path, names: list[str]) -> TableStart:
    """Find the header that has most of these names. If no row has any, take the table's first row for it."""
    tops, wanted = _tops(lines, path), set(map(folded, names))

    def held(row: Row) -> int:
        return len(wanted.intersection(map(folded, row.cells)))

    header = max(
        (row for top in tops for row in top),
        key=lambda row: (held(row), row.delimiter != BLANKS, not row.is_title, -row.line),
    )
    header = header if held(header) else _widest_table(tops)[0]
    return TableStart(header.line, header.delimiter, header.cells, True)


def start_of_numbered(lines: list[str], path: Path, label: str, has_header: bool | None) -> TableStart:
    """For new rows of a table whose columns go by their positions. They may lack the label."""
    rows = _widest_table(_tops(lines, path))
    first, width = rows[0], max(row.width for row in rows)
    if has_header is None:
        has_header = _counts_columns(first) and not label.startswith("-")
        if has_header and not first.holds(label):
            raise InputError(
                f"data: line {first.line} of {path} may be a header or a sample. "
                "Remove it, or write its numbers with a decimal mark."
            )
    names = first.cells if has_header else list(map(str, range(width)))
    return TableStart(first.line, first.delimiter, names, has_header)


def _tops(lines: list[str], path: Path) -> list[list[Row]]:
    blanks = kind_of_blanks(lines)
    tops = [_top_between(lines, blanks) if blanks in (BLANKS, TABS) else _top(lines, blanks)]
    tops += [_top(lines, delimiter) for delimiter in DELIMITERS]
    if not any(tops):
        raise InputError(f"data: {path} is empty. Export it again.")
    return tops


def _likeness_to_header(row: Row) -> tuple[bool, bool, int, int, str]:
    """Any sentence has blanks, so they count least. The first cell does not count, since an index has no heading."""
    is_delimited = row.delimiter != BLANKS and row.width > 1
    return is_delimited, not row.is_title, sum(map(bool, row.cells[1:])), -row.line, row.delimiter


def _counts_columns(row: Row) -> bool:
    """As pandas numbers columns that have no names."""
    named = [cell for cell in row.cells if cell]
    return any(named == [str(start + at) for at in range(len(named))] for start in (0, 1))


def _top(lines: list[str], delimiter: str) -> list[Row]:
    reader, rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), list[Row](), 1
    with suppress(csv.Error):  # as under another delimiter than the file's
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, delimiter, stripped))
            if len(rows) == MOST_TITLE_ROWS:
                break
            line = reader.line_num + 1
    return rows


def _top_between(lines: list[str], blanks: str) -> list[Row]:
    every = (Row(number, blanks, cells_between(line, blanks)) for number, line in enumerate(lines, 1))
    rows = list(islice((row for row in every if any(row.cells)), MOST_TITLE_ROWS))
    samples = [row for row in rows if not row.cells[0].startswith("#")]
    if not samples:
        return []
    width = Counter(len(row.cells) for row in reversed(samples)).most_common(1)[0][0]
    start = next(row for row in samples if len(row.cells) == width or all(map(is_number, row.cells)))
    titles, table = rows[: rows.index(start)], rows[rows.index(start) :]
    names = _names_above(titles[-1], table) if titles and any(map(is_number, start.cells)) else None
    if names:
        table.insert(0, titles.pop()._replace(cells=names))
    return [row._replace(is_title=True) for row in titles] + table


def _names_above(row: Row, table: list[Row]) -> list[str] | None:
    """NumPy writes its header as a comment, and R and pandas write no heading above their row numbers."""
    width, firsts = len(table[0].cells), [each.cells[0] for each in table]
    if row.cells[0].startswith("#"):
        names = row.cells[1:] if row.cells[0] == "#" and len(row.cells) > width else row.cells
    else:
        are_numbered = all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(firsts)
        names = ["", *row.cells] if are_numbered else []
    return names if len(names) == width else None


def _widest_table(tops: list[list[Row]]) -> list[Row]:
    """Return the rows from the first that is no title, under the delimiter that gives most rows one width."""

    def fit(top: list[Row]) -> tuple[int, int]:
        widths = Counter(len(row.cells) for row in top if row.width > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 1))

    tables = ([row for row in top if not row.is_title] for top in tops)
    top = max(tables, key=lambda top: (fit(top)[0], len(top)))
    if top and top[0].delimiter == BLANKS:  # its titles are gone
        return top
    return top[next((at for at, row in enumerate(top) if row.width > 1 and len(row.cells) >= fit(top)[1]), 0) :]


def _is_header(first: Row, rest: list[Row], label: str, path: Path) -> bool:
    """For a label that may be a position."""
    if first.holds(label) and _counts_columns(first):
        return True
    below = (list(islice((row.cells[at] for row in rest if at < len(row.cells)), 10)) for at in range(first.width))
    above_numbers = [
        cell for cell, column in zip(first.cells, below, strict=False) if any(map(is_number, column)) and cell
    ]
    if any(not is_number(cell) and folded(cell) not in MISSING for cell in above_numbers):
        return True
    if above_numbers and not first.holds(label):
        return False
    raise InputError(
        f"data: line {first.line} of {path} may be a header or a sample. Set data.header to true or false."
    )
