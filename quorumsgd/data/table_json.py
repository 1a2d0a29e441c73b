"""A table as a JSON array of records, or as JSON lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quorumsgd.errors import InputError, shown
from quorumsgd.system.text_files import Encoding, read_text

JSON = (".json", ".jsonl", ".ndjson")
_ADVICE = 'Write an array of records such as {"width": 1.5, "label": "oak"}, or one record a line.'
_START = re.compile(r"[^\s\x1a]")


def frame_of_json(path: Path, encoding: Encoding) -> Any:
    """A key that a record lacks is an empty cell."""
    import pandas

    try:
        values = list(_values(read_text(path, "data", encoding)))
        records = [record for value in values for record in (value if isinstance(value, list) else [value])]
        _check_records(records, path)
        return pandas.DataFrame([dict(_cells(record)) for record in records])
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"data: line {error.lineno} of {path} is no JSON ({error.msg}). {_ADVICE}") from None
    except (ValueError, OverflowError, RecursionError):
        raise InputError(f"data: {path} nests too deep, or has too long a number. {_ADVICE}") from None


def _values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(strict=False), 0
    while start := _START.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _check_records(records: list[Any], path: Path) -> None:
    if not any(records):
        raise InputError(f"data: {path} is empty. Export it again.")
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"data: row {number} of {path} is {shown(record)}, which is no record. {_ADVICE}")
    if len(records) == 1 and all(isinstance(value, list | dict) for value in records[0].values()):
        raise InputError(f"data: {path} is one object, with the keys {shown(list(records[0]))}. {_ADVICE}")


def _cells(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An inner object gives columns such as `leaf.width`. True and false are words, as they are in a CSV file."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, bool | list) else value
