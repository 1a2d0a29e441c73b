"""Tables whose cells are parted by runs of spaces or tabs, as instruments and `numpy.savetxt` write them."""

import re
from itertools import dropwhile
from pathlib import Path

from quorumsgd.data.cells import is_number
from quorumsgd.errors import InputError

BLANKS, TABS = "blanks", "tabs"  # in place of a delimiter: any run of spaces and tabs, and any run of tabs
TELLING_LINES, CLOSELY_READ = 2000, 50

_QUOTED = r'"(?:[^"]|"")*"'
_CELL = {BLANKS: re.compile(rf"{_QUOTED}(?!\S)|\S+"), TABS: re.compile(rf"{_QUOTED}(?!\S)|\S[^\t]*")}


def kind_of_blanks(lines: list[str]) -> str:
    """Return BLANKS, TABS, or else a tab: then each tab counts, and a cell may be empty or have several words."""
    rows = [line for line in lines[:TELLING_LINES] if line.strip() and not line.startswith("#")]
    top = rows[:CLOSELY_READ]
    if 2 * sum("\t" in line for line in top) < len(top):
        return "\t" if 2 * sum(map(_has_delimiter, top)) > len(top) else BLANKS
    rows = list(dropwhile(lambda line: "\t" not in line, rows))  # titles
    for kind in ("\t", TABS, BLANKS):
        if _is_table([line.rstrip().split(kind) if kind == "\t" else _CELL[kind].findall(line) for line in rows]):
            return kind
    return "\t"


def cells_between(line: str, kind: str) -> list[str]:
    cells = (cell.strip() for cell in _CELL[kind].findall(line))
    return [cell[1:-1].replace('""', '"').strip() if re.fullmatch(_QUOTED, cell) else cell for cell in cells]


def with_single_tabs(lines: list[str], first: int, kind: str, header: list[str], path: Path) -> list[str]:
    """Comments become empty lines. A short row is refused, since nothing says which of its cells is missing."""
    rows = []
    for number, line in enumerate(lines, first):
        cells = _CELL[kind].findall(line) if kind == TABS or '"' in line else line.split()
        is_full = len(cells) == len(header)
        is_comment = bool(cells) and (cells[0] == "#" or cells[0].startswith("#") and not is_full)
        if is_full and not is_comment:
            rows.append("\t".join(cells))
        elif not cells or is_comment or ["", *cells_between(line, kind)] == header:
            rows.append("")
        else:
            raise InputError(
                f"data: line {number} of {path} has {len(cells)} cells between {kind}, and the table has "
                f"{len(header)} columns. Quote any cell or heading that holds a blank, and write NA in an empty cell."
            )
    return rows


def _has_delimiter(line: str) -> bool:
    """A comma inside a number or between quotes is none."""
    cells = [cell for cell in _CELL[BLANKS].findall(line) if not re.fullmatch(_QUOTED, cell)]
    marked = [cell for cell in cells if re.search("[,;|]", cell)]
    return any(cell == line.strip() or cell != cell.strip(",") or not is_number(cell) for cell in marked)


def _is_table(rows: list[list[str]]) -> bool:
    """All rows are of one width, no column is empty, and no cell holds several numbers."""
    if len(set(map(len, rows))) > 1 or not all(any(map(str.strip, column)) for column in zip(*rows, strict=True)):
        return False
    spaced = (cell for row in rows[:CLOSELY_READ] for cell in row if " " in cell.strip())
    return not any(all(map(is_number, cell.split())) and not is_number(cell) for cell in spaced)
