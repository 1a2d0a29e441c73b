"""A CSV file as people and spreadsheets save it, as cells and as numbers."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from quorumsgd.errors import InputError, shown, suggest

DELIMITERS = ",;\t|"
MOST_TITLE_ROWS = 50
_GROUPING = "[ '\u2019{other}]"
_UNSIGNED = r"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)?({mark}\d*)?([eE][-+]?\d+)?"
_NUMBER = {
    mark: re.compile("[-+]?" + _UNSIGNED.format(grouping=_GROUPING.format(other=other), mark=re.escape(mark)))
    for mark, other in (".,", ",.")
}


def folded(text: str) -> str:
    """Return the form in which names are compared: case, width, spacing, underscores and a full stop do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split()).removesuffix(".")


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    header: list[str]
    rows: list[tuple[int, list[str]]]  # each with its line number

    def column(self, name: str) -> int:
        matches = [index for index, heading in enumerate(self.header) if folded(heading) == folded(name)]
        if not matches:
            raise InputError(f"data: {self.path} has no column {shown(name)}. {suggest(name, self.header)}")
        if len(matches) > 1:
            raise InputError(f"data: {self.path} has {len(matches)} columns named {shown(name)}. Rename all but one.")
        return matches[0]

    def decimal_mark(self, columns: Iterable[int]) -> str:
        """Tell 1.5 from 1,5 by the first cell that can be read in only one way."""
        wanted, unclear = list(columns), None
        for line, cells in self.rows:
            for cell in (cells[index] for index in wanted if "." in cells[index] or "," in cells[index]):
                marks = [mark for mark in ".," if number(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
                if marks and unclear is None and ("," in cell or self.delimiter == ";"):
                    unclear = f"line {line} of {self.path} has {cell}"
        if unclear:
            raise InputError(f"data: {unclear}, which may be a fraction or thousands. Set data.decimal to '.' or ','.")
        return "."


def number(cell: str, mark: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return None
    try:
        value = float(re.sub(r"[^-+\deE" + mark + "]", "", cell).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 3e38 else None


def read_sheet(path: Path, label: str) -> Sheet:
    """Read the table whose header has the label column. Titles above it and empty rows are skipped."""
    text = _decoded(path)
    if not text.strip():
        raise InputError(f"data: {path} is empty. Export it again.")
    tops = {delimiter: list(islice(_rows(text, delimiter, path, False), MOST_TITLE_ROWS)) for delimiter in DELIMITERS}
    candidates = [
        (sum(map(bool, cells)), -line, delimiter, cells)
        for delimiter, top in tops.items()
        for line, cells in top
        if folded(label) in map(folded, cells)
    ]
    if not candidates:
        widest = max((cells for top in tops.values() for _, cells in top), key=len, default=[])
        raise InputError(f"data.label: no header row of {path} has the column {shown(label)}. {suggest(label, widest)}")
    _, negative_line, delimiter, header = max(candidates)
    rows = []
    for line, cells in _rows(text, delimiter, path, True):
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if line <= -negative_line or cells == header or is_comment:  # joined files repeat their header
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"data: line {line} of {path} has {len(cells)} cells, and the header has {len(header)}. "
                f"Quote any cell that holds {shown(delimiter)}."
            )
        rows.append((line, cells + [""] * (len(header) - len(cells))))
    if not rows:
        raise InputError(f"data: {path} has a header and no rows. Add some.")
    return Sheet(path, delimiter, header, rows)


def _decoded(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"data: cannot read {path}: {error.strerror}. Mend the path.") from None
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x1a]", "", re.sub("[\u00a0\u202f]", " ", text)))
    raise InputError(f"data: {path} is not a text file. Save it as CSV in UTF-8.")


def _rows(text: str, delimiter: str, path: Path, complain: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if complain and reader.line_num > line and any(delimiter in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quoted cell swallows other rows")
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        if complain:
            raise InputError(f"data: line {line} of {path} cannot be read ({error}). Close its quotes.") from None
