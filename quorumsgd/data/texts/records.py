"""The records of a file of texts: JSON, a table, Parquet, or a word on each line as in CoNLL."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from quorumsgd.data.cells import folded
from quorumsgd.data.sheet import PARQUET, reading_parquet
from quorumsgd.data.table_json import JSON
from quorumsgd.data.table_start import start_at_names
from quorumsgd.errors import InputError, shown, suggest
from quorumsgd.system.text_files import Encoding, text_lines

TABLES, WORD_LISTS = (".csv", ".tsv"), (".conll", ".iob", ".iob2", ".bio")
TOP_LINES = 1000  # among which a table's header is looked for


class Record(NamedTuple):
    place: str  # as an error names it
    values: dict[str, Any]  # by folded key

    @classmethod
    def of(cls, place: str, entry: Any) -> "Record":
        if not isinstance(entry, Mapping):
            raise InputError(f'data: {place} is no JSON object. Write each as in {{"text": "Some words."}}.')
        return cls(place, {folded(str(key)): value for key, value in entry.items()})

    def get(self, key: str | None) -> Any:
        return None if key is None else self.values.get(folded(key))

    def has(self, key: str) -> bool:
        return folded(key) in self.values

    def first_of(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if self.get(key) is not None), None)

    def text(self, key: str, option: str = "field") -> str:
        text = self.get(key)
        if option == "completion" and type(text) in (int, float):
            return str(text)
        if not isinstance(text, str):
            raise self.error(f"has no text under {shown(key)}, which data.{option} names. {suggest(key, self.values)}")
        return self.checked(text)

    def checked(self, text: str) -> str:
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise self.error("has half of a character, such as an emoji that was cut. Remove it.")
        return text

    def error(self, problem: str) -> InputError:
        return InputError(f"data: {self.place} {problem}")


def has_records(path: Path, is_table: bool | None) -> bool:
    """Otherwise it is plain text."""
    suffix = path.suffix.lower()
    return suffix in JSON or (suffix in (*TABLES, *PARQUET, *WORD_LISTS) if is_table is None else is_table)


def records_of(path: Path, encoding: Encoding, headings: list[str]) -> Iterator[Record]:
    """A table's header is the row that has most of `headings`."""
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        return _of_parquet(path)
    lines = text_lines(path, "data", encoding)
    if suffix in JSON:
        return _of_json(lines, path)
    return _of_word_list(lines, path) if suffix in WORD_LISTS else _of_table(lines, path, headings)


def _of_json(lines: Iterator[str], path: Path) -> Iterator[Record]:
    """Either an object on each line, or one array of them."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if is_first and line.lstrip().startswith("["):
            entries = _parsed("\n".join([line, *lines]), number, path)
            yield from (Record.of(f"record {at} of {path}", entry) for at, entry in enumerate(entries, 1))
        elif line.strip():
            is_first = False
            yield Record.of(f"line {number} of {path}", _parsed(line, number, path))


def _parsed(text: str, first_line: int, path: Path) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"data: line {line} of {path} is no JSON object, or part of an array of them.\n"
            'Write one a line, as in {"text": "Some words."}.'
        ) from None


def _of_table(lines: Iterator[str], path: Path, headings: list[str]) -> Iterator[Record]:
    top = list(islice(lines, TOP_LINES))
    start = start_at_names(top, path, headings)
    csv.field_size_limit(sys.maxsize)
    quote = None if start.delimiter == "\t" and not _has_closed_quotes(top) else '"'
    body = (f"{line}\n" for line in chain(top[start.line :], lines))
    rows = csv.reader(body, delimiter=start.delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    place = f"line {start.line + 1} of {path}"
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(start.header) :]):
                raise InputError(
                    f"data: {place} has {len(cells)} cells, and the table has {len(start.header)} columns. "
                    f"Quote any cell that holds {shown(start.delimiter)}."
                )
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != start.header:
                yield Record.of(place, dict(zip(start.header, cells, strict=False)))
            place = f"line {start.line + rows.line_num + 1} of {path}"
    except csv.Error:
        raise InputError(
            f'data: {place} has a quote out of place. Quote its cell, and write each " in it twice.'
        ) from None


def _has_closed_quotes(lines: list[str]) -> bool:
    """Many files with tabs quote nothing, and a quote in them is part of the text."""
    try:
        return all(True for _ in csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return False


def _of_parquet(path: Path) -> Iterator[Record]:
    with reading_parquet(path):
        from pyarrow import parquet

        batches = parquet.ParquetFile(path).iter_batches(1024, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from (Record.of(f"row {number} of {path}", row) for number, row in enumerate(rows, 1))


def _of_word_list(lines: Iterator[str], path: Path) -> Iterator[Record]:
    """A word is in the first column and its tag in the last. An empty line ends a sentence."""
    numbered = ((number, line.split()) for number, line in enumerate(lines, 1) if not line.startswith("-DOCSTART-"))
    for is_sentence, group in groupby(numbered, key=lambda each: bool(each[1])):
        if is_sentence:
            numbers, rows = zip(*group, strict=True)
            tags = [row[-1] for row in rows if len(row) > 1]
            words = {"tokens": [row[0] for row in rows], "tags": tags}
            yield Record(f"the sentence at line {numbers[0]} of {path}", words)
