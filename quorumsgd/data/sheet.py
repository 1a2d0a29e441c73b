"""A table's file as named columns. Pandas reads it, from the row at which the table starts."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.cells import Column, folded, is_number, number
from quorumsgd.data.table_start import position_of, table_start
from quorumsgd.errors import InputError, cause, needs_extra, shown, suggest
from quorumsgd.system.text_files import read_text

PARQUET = (".parquet", ".pq")


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str  # empty for Parquet
    header: list[str]
    columns: list[Column]
    lines: NDArray[np.intp]  # of the rows

    def place(self, row: int | np.integer) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]} of {self.path}"

    def index(self, name: str) -> int:
        """Find a column by its heading, or else by its position."""
        matches = self._by_heading.get(folded(name), [])
        if len(matches) > 1:
            raise InputError(f"data: {self.path} has {len(matches)} columns named {shown(name)}. Rename all but one.")
        if (index := matches[0] if matches else position_of(name, len(self.header))) is None:
            raise InputError(f"data: {self.path} has no column {shown(name)}. {suggest(name, self.header[:200])}")
        return index

    def decimal_mark(self, indices: Iterable[int]) -> str:
        """Tell 1.5 from 1,5 by the first cell that can be read in only one way."""
        if not self.delimiter:
            return "."
        marked = [self.columns[index] for index in indices if re.search("[.,]", "".join(self.columns[index]))]
        unclear = None
        for row, cells in enumerate(zip(*marked, strict=True)):
            for cell in (cell for cell in cells if "." in cell or "," in cell):
                marks = [mark for mark in ".," if number(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
                if marks and unclear is None and ("," in cell or self.delimiter == ";"):
                    unclear = f"{self.place(row)} has {cell}"
        if unclear:
            raise InputError(f"data: {unclear}, which may be a fraction or thousands. Set data.decimal to '.' or ','.")
        return "."

    @cached_property
    def _by_heading(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, heading in enumerate(self.header):
            indices[folded(heading)].append(index)
        return indices


def read_sheet(path: Path, label: str, has_header: bool | None) -> Sheet:
    sheet = _parquet(path) if path.suffix.lower() in PARQUET else _delimited(path, label, has_header)
    if not len(sheet.lines):
        raise InputError(f"data: {path} has a header and no rows. Add some.")
    return sheet


def _delimited(path: Path, label: str, has_header: bool | None) -> Sheet:
    """Titles above the table, empty rows, comments and repeated headers are skipped."""
    text = unicodedata.normalize("NFC", read_text(path, "data"))
    lines = re.sub("[\u200b\x1a]", "", re.sub("[\u00a0\u202f]", " ", text)).split("\n")
    start = table_start(lines, path, label, has_header)
    cells, numbered = _cells(lines, start.line, start.delimiter, len(start.header), path)
    is_row = np.ones(len(cells), bool)
    firsts = ("", start.header[0]) if start.has_header else ("",)
    for row, first in enumerate(cells[:, 0].tolist()):
        if first.strip() in firsts or first.startswith("#"):
            stripped = [cell.strip() for cell in cells[row]]
            is_blank = stripped[0][:1] in ("", "#") and not any(stripped[1:])
            is_row[row] = not (is_blank or start.has_header and stripped == start.header)
    sheet = Sheet(path, start.delimiter, start.header, list(cells[is_row].T), numbered[is_row])
    if start.has_header and has_header is None:
        _check_is_header(sheet, label, start.line)
    return sheet


def _cells(lines: list[str], first: int, delimiter: str, width: int, path: Path) -> tuple[Column, NDArray[np.intp]]:
    """Return the cells from the line with the number `first` on, and each row's line."""
    import pandas

    body = [line.rstrip(delimiter + " ") for line in lines[first - 1 :]]
    try:
        cells = pandas.read_csv(
            io.StringIO("\n".join([delimiter.join("-" * width), *body])),  # so that pandas takes no other width
            sep=delimiter,
            header=None,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        ).to_numpy()[1:]
    except pandas.errors.ParserError as error:
        if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise InputError(
                f"data: line {first + int(long[1]) - 2} of {path} has {long[2]} cells, and the table has {width} "
                f"columns. Quote any cell that holds {shown(delimiter)}."
            ) from None
        unclosed = re.search(r"starting at row (\d+)", str(error))
        raise _unclosed(path, first + int(unclosed[1]) - 1 if unclosed else first) from None
    numbered = first + np.arange(len(cells))
    if len(cells) < len(body) - (not body[-1]):  # some quoted cell has several lines
        breaks = np.array([sum(cell.count("\n") for cell in row) for row in cells])
        numbered += breaks.cumsum() - breaks
        for row in np.flatnonzero(breaks):
            if any(delimiter in cell and "\n" in cell for cell in cells[row]):
                raise _unclosed(path, numbered[row])
    return cells, numbered


def _unclosed(path: Path, line: int) -> InputError:
    return InputError(f"data: line {line} of {path} has a quoted cell that swallows other rows. Close its quotes.")


def _check_is_header(sheet: Sheet, label: str, line: int) -> None:
    """A row of numbers that holds the label's name may be a sample of the class with that name."""
    index = sheet.index(label)
    others = [heading for place, heading in enumerate(sheet.header) if place != index]
    if not is_number(label) and any(map(is_number, others)) and sheet.header[index] in sheet.columns[index]:
        raise InputError(
            f"data: line {line} of {sheet.path} looks like a sample, not a header, since {shown(label)} is also a "
            f"value of its column.\nSet data.header to false and data.label to {index}, or data.header to true."
        )


def _parquet(path: Path) -> Sheet:
    import pandas

    with needs_extra("parquet", f"data: {path.name}"):
        import pyarrow  # noqa: F401
    try:
        frame = pandas.read_parquet(path, use_threads=False)
    except Exception as error:  # Arrow has errors of its own
        problem = getattr(error, "strerror", None) or cause(error)
        raise InputError(f"data: cannot read {path}: {problem}. Name a Parquet file.") from None
    columns = [
        column.to_numpy(np.float64, na_value=np.nan)
        if pandas.api.types.is_numeric_dtype(column)
        else column.astype("string").to_numpy(object, na_value="")
        for _, column in frame.items()
    ]
    return Sheet(path, "", list(map(str, frame.columns)), columns, np.arange(len(frame)) + 1)
