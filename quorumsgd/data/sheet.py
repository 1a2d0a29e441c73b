"""A table's file as named columns. Pandas reads it, from the row at which the table starts."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.cells import Column, folded, is_number, number
from quorumsgd.data.table_blanks import BLANKS, TABS, with_single_tabs
from quorumsgd.data.table_json import JSON, frame_of_json
from quorumsgd.data.table_start import TableStart, position_of, table_start
from quorumsgd.errors import InputError, cause, needs_extra, shown, suggest
from quorumsgd.system.text_files import Encoding, read_text

PARQUET = (".parquet", ".pq")


class Typing(NamedTuple):
    """Has pandas parse the columns that hold nothing but plain numbers, which is several times as fast."""

    mark: str
    text: Collection[int]  # the columns that stay text even so


@dataclass(frozen=True)
class Sheet:
    path: Path | str
    delimiter: str  # empty for Parquet, JSON and a DataFrame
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

    def has(self, heading: str) -> bool:
        return folded(heading) in self._by_heading

    def part(self, rows: slice) -> "Sheet":
        return replace(self, columns=[column[rows] for column in self.columns], lines=self.lines[rows])

    def marked(self, indices: Iterable[int]) -> list[Column]:
        """Return those of these columns whose text has a point or a comma."""
        texts = (self.columns[index] for index in indices if self.columns[index].dtype == object)
        return [column for column in texts if re.search("[.,]", "".join(column))]

    def decimal_mark(self, indices: Iterable[int], usual: str | None = None) -> str:
        """Tell 1.5 from 1,5 by the first cell that can be read in only one way. If there is none, take the `usual`."""
        marked = self.marked(indices) if self.delimiter else []
        unclear = None
        for row, cells in enumerate(zip(*marked, strict=True)):
            for cell in (cell for cell in cells if "." in cell or "," in cell):
                marks = [mark for mark in ".," if number(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
                if marks and unclear is None and ("," in cell or self.delimiter == ";"):
                    unclear = f"{self.place(row)} has {cell}"
        if unclear and not usual:
            raise InputError(f"data: {unclear}, which may be a fraction or thousands. Set data.decimal to '.' or ','.")
        return usual or "."

    @cached_property
    def _by_heading(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, heading in enumerate(self.header):
            indices[folded(heading)].append(index)
        return indices


def read_sheet(path: Path, label: str, has_header: bool | None, encoding: Encoding, named_index: bool) -> Sheet:
    if path.suffix.lower() in PARQUET:
        sheet = _parquet(path, named_index)
    elif path.suffix.lower() in JSON:
        sheet = sheet_of_frame(frame_of_json(path, encoding), path)
    else:
        sheet = _delimited(path, label, has_header, encoding)
    if not len(sheet.lines):
        raise InputError(f"data: {path} has a header and no rows. Add some.")
    return sheet


def lines_of(text: str) -> list[str]:
    if not text.isascii():
        text = re.sub("[\u00a0\u202f]", " ", unicodedata.normalize("NFC", text)).replace("\u200b", "")
    return text.replace("\x1a", "").split("\n")


def sheet_of_lines(lines: list[str], first: int, start: TableStart, path: Path, typing: Typing | None = None) -> Sheet:
    """`first` is the number of the first line. Empty rows, comments and the header, wherever it recurs, are skipped."""
    columns, numbered = _cells(lines, first, start, path, typing)
    is_row = np.ones(len(numbered), bool)
    for row in _rows_that_may_be_none(columns[0], start):
        stripped = [str(column[row]).strip() if column[row] == column[row] else "" for column in columns]
        is_blank = stripped[0][:1] in ("", "#") and not any(stripped[1:])
        is_row[row] = not (is_blank or start.has_header and stripped == start.header)
    return Sheet(path, start.delimiter, start.header, [column[is_row] for column in columns], numbered[is_row])


def sheet_of_frame(frame: Any, source: Path | str, first: int = 1) -> Sheet:
    return Sheet(source, "", list(map(str, frame.columns)), _columns(frame), first + np.arange(len(frame)))


def with_named_index(frame: Any) -> Any:
    """Make a column of each level of the index that has a name, as `to_csv` does, unless there is such a column."""
    headings = {folded(str(name)) for name in frame.columns}
    names = [None if name is None else folded(str(name)) for name in frame.index.names]
    levels = [level for level, name in enumerate(names) if name and name not in headings]
    return frame.reset_index(levels, allow_duplicates=True) if levels else frame


def _delimited(path: Path, label: str, has_header: bool | None, encoding: Encoding) -> Sheet:
    lines = lines_of(read_text(path, "data", encoding))
    start = table_start(lines, path, label, has_header)
    sheet = sheet_of_lines(lines[start.line - 1 :], start.line, start, path)
    if start.has_header and has_header is None:
        _check_is_header(sheet, label, start.line)
    return sheet


def _rows_that_may_be_none(firsts: Column, start: TableStart) -> Iterable[int]:
    if firsts.dtype != object:
        return map(int, np.flatnonzero(np.isnan(firsts)))
    suspect = ("", start.header[0]) if start.has_header else ("",)
    return (row for row, first in enumerate(firsts.tolist()) if first.strip() in suspect or first.startswith("#"))


def _cells(
    lines: list[str], first: int, start: TableStart, path: Path, typing: Typing | None
) -> tuple[list[Column], NDArray[np.intp]]:
    """Return the columns, and each row's line."""
    import pandas

    delimiter, width = start.delimiter, len(start.header)
    if delimiter in (BLANKS, TABS):
        lines, delimiter = with_single_tabs(lines, first, delimiter, start.header, path), "\t"
    body = [line.rstrip(delimiter + " ") for line in lines]
    options: dict[str, Any] = {"dtype": object, "na_filter": False}
    if typing is not None:
        options = {"dtype": dict.fromkeys(typing.text, object), "na_values": [""], "decimal": typing.mark}
    try:
        frame = pandas.read_csv(
            io.StringIO("\n".join([delimiter.join("0" * width), *body])),  # so that pandas takes no other width
            sep=delimiter,
            header=None,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **options,
        )[1:]
    except pandas.errors.ParserError as error:
        if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise InputError(
                f"data: line {first + int(long[1]) - 2} of {path} has {long[2]} cells, and the table has {width} "
                f"columns. Quote any cell that holds {shown(delimiter)}."
            ) from None
        unclosed = re.search(r"starting at row (\d+)", str(error))
        raise _unclosed(path, first + int(unclosed[1]) - 1 if unclosed else first) from None
    columns = list(frame.to_numpy().T) if typing is None else _columns(frame)
    numbered = first + np.arange(len(frame))
    if len(frame) < len(body) - (not body[-1]):  # some quoted cell has several lines
        texts = [column for column in columns if column.dtype == object]
        breaks = np.array([sum(column[row].count("\n") for column in texts) for row in range(len(frame))])
        numbered += breaks.cumsum() - breaks
        for row in np.flatnonzero(breaks):
            if any(delimiter in column[row] and "\n" in column[row] for column in texts):
                raise _unclosed(path, numbered[row])
    return columns, numbered


def _columns(frame: Any) -> list[Column]:
    import pandas

    return [
        column.to_numpy(np.float64, na_value=np.nan)
        if pandas.api.types.is_numeric_dtype(column)
        else column.astype(pandas.StringDtype("python")).to_numpy(object, na_value="")
        for _, column in frame.items()
    ]


def _unclosed(path: Path, line: int) -> InputError:
    return InputError(f"data: line {line} of {path} has a quoted cell that swallows other rows. Close its quotes.")


def _check_is_header(sheet: Sheet, label: str, line: int) -> None:
    """A row of numbers that holds the label's name may be a sample of the class with that name."""
    index = sheet.index(label)
    others = {place: heading for place, heading in enumerate(sheet.header) if place != index}
    if is_number(label) or not any(map(is_number, others.values())) or sheet.header[index] not in sheet.columns[index]:
        return
    counts_columns = list(others.values()) == list(map(str, range(len(others))))
    if not counts_columns and all(_form(others[place]) in map(_form, sheet.columns[place]) for place in others):
        raise InputError(
            f"data: line {line} of {sheet.path} looks like a sample, not a header, since {shown(label)} is also a "
            f"value of its column.\nSet data.header to false and data.label to {index}, or data.header to true."
        )


def _form(cell: str) -> str:
    """Tell words from numbers, and a heading such as 2019 from values such as 7 or 1250.5."""
    return re.sub(r"\d", "9", re.sub(r"[.,]\d*", ".", cell.strip())) if is_number(cell) else "word"


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    with needs_extra("parquet", f"data: {path.name}"):
        import pyarrow  # noqa: F401
    try:
        yield
    except Exception as error:  # Arrow has errors of its own
        problem = getattr(error, "strerror", None) or cause(error)
        raise InputError(f"data: cannot read {path}: {problem}. Name a Parquet file.") from None


def _parquet(path: Path, named_index: bool) -> Sheet:
    import pandas

    with reading_parquet(path):
        frame = pandas.read_parquet(path, use_threads=False)
    return sheet_of_frame(with_named_index(frame) if named_index else frame, path)
