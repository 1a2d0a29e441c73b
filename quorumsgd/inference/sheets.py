"""New rows, from a file or from Python, as sheets of a bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from quorumsgd.data.cells import folded
from quorumsgd.data.sheet import (
    PARQUET,
    Sheet,
    Typing,
    lines_of,
    reading_parquet,
    sheet_of_frame,
    sheet_of_lines,
    with_named_index,
)
from quorumsgd.data.table_json import JSON, frame_of_json
from quorumsgd.data.table_start import TableStart, position_of, start_at_names, start_of_numbered
from quorumsgd.errors import InputError, cause, shown
from quorumsgd.inference.parts import as_path
from quorumsgd.system.text_files import Encoding, text_blocks

BLOCK_BYTES, FRAME_ROWS = 1 << 21, 1 << 15
GIVEN_ROWS = "the given rows"
MOST_NAMED = 8


@dataclass
class Sheets:
    """Each sheet has all the `needed` columns, under their names."""

    needed: list[str]
    words: Sequence[str]  # the columns that must stay text
    training: Mapping[str, Any]  # the options with which the training's file was read
    mark: str | None = None  # the decimal mark, once it is known
    encoding: Encoding = None

    def read(self, source: Any) -> Iterator[tuple[Sheet, str]]:
        """Yield each sheet with its decimal mark."""
        path, rows = as_path(source), 0
        is_text = path is not None and path.suffix.lower() not in (*PARQUET, *JSON)
        for sheet in self._of_text(path) if path and is_text else self._of_frames(path, source):
            self._check_columns(sheet)
            rows += len(sheet.lines)
            yield sheet, self._mark_of(sheet)
        if not rows:
            raise InputError(f"there are no rows in {path or 'what was given'}. Add some.")

    def _of_text(self, path: Path) -> Iterator[Sheet]:
        start, first = None, 1
        for text in _whole_rows(text_blocks(path, "data", BLOCK_BYTES, self.encoding)):
            lines = lines_of(text.removesuffix("\n"))
            if start is None:
                start = self._start(lines, path)
                above = start.line - 1 + start.has_header
                lines, first = lines[above:] or [""], 1 + above
            yield sheet_of_lines(lines, first, start, path, self._typing(text, start))
            first += len(lines)

    def _start(self, lines: list[str], path: Path) -> TableStart:
        label, has_header = str(self.training.get("label")), self.training.get("header")
        if not all(name.lstrip("-").isdecimal() for name in (label, *self.needed)):
            return start_at_names(lines, path, self.needed)
        start = start_of_numbered(lines, path, label, has_header)
        return start if start.has_header else start._replace(header=self._positions(len(start.header), path))

    def _positions(self, width: int, source: object) -> list[str]:
        """Name the columns of rows without a header. They are the training's, with or without the label."""
        ignored = self.training.get("ignore") or []
        whole = len(self.needed) + 1 + (1 if isinstance(ignored, str) else len(ignored))
        label = position_of(str(self.training.get("label")), whole)
        if width == len(self.needed):
            return self.needed
        if label is None or width not in (whole, whole - 1):
            raise InputError(
                f"{source}: there are {width} columns and no names, and the model takes {len(self.needed)}.\n"
                f"Give the columns {_listed(self.needed)}, in that order."
            )
        return [str(position) for position in range(whole) if width == whole or position != label]

    def _typing(self, text: str, start: TableStart) -> Typing | None:
        """Cells stay text for as long as they may have to tell the decimal mark."""
        signs = '."' if start.delimiter == "," else ".,"
        is_undecided = self.mark is None and any(sign in text for sign in signs)
        if is_undecided or start.has_header and start.header[0].isdecimal():  # such a header would pass for a row
            return None
        words = set(map(folded, self.words))
        return Typing(self.mark or ".", [at for at, name in enumerate(start.header) if folded(name) in words])

    def _of_frames(self, path: Path | None, source: Any) -> Iterator[Sheet]:
        if path is None:
            frames = _slices(_as_frame(source))
        elif path.suffix.lower() in JSON:
            frames = _slices(frame_of_json(path, self.encoding))
        else:
            frames = _parquet_frames(path)
        first = 1
        for frame in frames:
            sheet = sheet_of_frame(with_named_index(frame), path or GIVEN_ROWS, first)
            if _has_no_names(source):
                sheet = replace(sheet, header=self._positions(len(sheet.header), GIVEN_ROWS))
            yield sheet
            first += len(frame)

    def _check_columns(self, sheet: Sheet) -> None:
        absent = [name for name in self.needed if not sheet.has(name)]
        if absent:
            raise InputError(
                f"the model needs the column{'s' * (len(absent) > 1)} {_listed(absent)}, and the header of "
                f"{sheet.path} has only {_listed(sheet.header)}.\nAdd what it lacks, or mend the names."
            )

    def _mark_of(self, sheet: Sheet) -> str:
        if self.mark is not None:
            return self.mark
        indices = [sheet.index(name) for name in self.needed]
        mark = sheet.decimal_mark(indices, self.training.get("decimal"))
        self.mark = mark if sheet.marked(indices) else None
        return mark


def _whole_rows(blocks: Iterator[str]) -> Iterator[str]:
    """Lines from a quote that is still open at a block's end go with the next block."""
    carried = ""
    for block in blocks:
        text = carried + block
        end, quotes = len(text), text.count('"')
        while quotes % 2 and end > len(carried):
            line_start = text.rfind("\n", 0, end - 1) + 1
            end, quotes = line_start, quotes - text.count('"', line_start, end)
        if quotes % 2 or len(text) - end > BLOCK_BYTES // 2 or len(block) < BLOCK_BYTES // 4:
            end = len(text)  # a stray quote, as in 5", or the file's end
        carried = text[end:]
        if end:
            yield text[:end]
    if carried:
        yield carried


def _parquet_frames(path: Path) -> Iterator[Any]:
    with reading_parquet(path):
        from pyarrow.parquet import ParquetFile

        file, done = ParquetFile(path), 0
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        # Of evenly spaced numbers the file keeps only the ends and the step, so no batch has them.
        ranges = [index for index in indices if isinstance(index, dict) and index["name"]]
        for batch in file.iter_batches(FRAME_ROWS):
            frame = batch.to_pandas()
            for index in ranges:
                if index["name"] not in frame:
                    frame[index["name"]] = index["start"] + index["step"] * np.arange(done, done + len(frame))
            done += len(frame)
            yield frame


def _has_no_names(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and not hasattr(source[0], "keys")
    return hasattr(source, "ndim") and not hasattr(source, "keys") and not getattr(source.dtype, "names", None)


def _as_frame(source: Any) -> Any:
    """A mapping, a Series or a sequence of single values is one row."""
    import pandas

    if isinstance(source, pandas.DataFrame):
        return source
    try:
        if hasattr(source, "to_pandas"):  # as the tables of Arrow and Polars have
            return source.to_pandas()
        rows = np.asarray(source) if isinstance(source, Tensor) else source
        some = dict(rows).values() if hasattr(rows, "keys") else rows[:1]
        is_one_row = len(some) and all(map(pandas.api.types.is_scalar, some))
        return pandas.DataFrame([rows] if is_one_row else rows)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a {type(source).__name__} cannot be read as rows ({cause(error)}). "
            "Pass a DataFrame, a list of dicts, or a file's path."
        ) from None


def _slices(frame: Any) -> Iterator[Any]:
    return (frame.iloc[start : start + FRAME_ROWS] for start in range(0, len(frame), FRAME_ROWS))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(map(shown, names[:MOST_NAMED])) + more
