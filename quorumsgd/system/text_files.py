"""A text file as editors and spreadsheets save it."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from quorumsgd.errors import InputError


def read_text(path: Path, key: str) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with any kind of line end. `key` is what has named the file."""
    return "".join(text_blocks(path, key, -1))


def text_blocks(path: Path, key: str, size: int) -> Iterator[str]:
    """Yield the text in whole lines, about `size` bytes at a time, or with -1 all at once."""
    try:
        with path.open("rb") as file:
            is_wide = size > 0 and file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            source: IO[Any] = io.TextIOWrapper(file, "utf-16") if is_wide else file
            while block := source.read(size) + source.readline():
                yield _decoded(block)
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}. Mend the path.") from None
    except UnicodeError:
        raise InputError(f"{key}: {path} is not a text file. Save it as plain text in UTF-8.") from None


def for_spreadsheet(entry: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(entry, str) or re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", entry):
        return entry
    entry = entry.replace("\r", " ")
    return f"'{entry}" if entry.lstrip().startswith(("=", "+", "-", "@")) else entry


def _decoded(content: bytes | str) -> str:
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])  # type: ignore[arg-type]  # it keeps a str
    if decoded.contains_replacement_characters or "\0" in (text := decoded.unicode_markup or ""):
        raise UnicodeError
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
