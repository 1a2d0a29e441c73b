"""A text file as editors and spreadsheets save it."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from quorumsgd.errors import InputError, shown

log = logging.getLogger("quorumsgd")

Encoding = str | list[str] | None  # its name, or those to try after Unicode's, or None to detect it
TELLING_LINES = 2000

_warn_once = cache(log.warning)  # a file may be read in several passes


def read_text(path: Path, key: str, encoding: Encoding = None) -> str:
    """`key` is what has named the file. Lines end in a line feed."""
    return "".join(text_blocks(path, key, -1, encoding))


def text_lines(path: Path, key: str, encoding: Encoding = None) -> Iterator[str]:
    for block in text_blocks(path, key, 1 << 20, encoding):
        yield from block.removesuffix("\n").split("\n")


def text_blocks(path: Path, key: str, size: int, encoding: Encoding = None) -> Iterator[str]:
    """Yield the text in whole lines, about `size` characters at a time, or with -1 all at once."""
    name, lines_before = "", 0
    try:
        name = encoding if isinstance(encoding, str) else _detected(path, key, encoding or [])
        with path.open(encoding=name, errors="surrogateescape") as file:
            while block := file.read(size) + file.readline():
                if flaw := (not block.isascii() or "\0" in block) and re.search("[\0\udc80-\udcff]", block):
                    line = lines_before + block.count("\n", 0, flaw.start()) + 1
                    raise InputError(
                        f"{key}: line {line} of {path} is no text in {name}. Mend that line. Or {_advice(key)}"
                    )
                lines_before += block.count("\n")
                yield block.replace("\ufeff", "")
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}. Mend the path.") from None
    except UnicodeError:
        raise InputError(f"{key}: {path} is no text in {name}. Export it again. Or {_advice(key)}") from None
    except LookupError:
        raise InputError(f"{key}: there is no encoding {shown(encoding)}. Name one such as utf-8 or cp1251.") from None


def for_spreadsheet(entry: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(entry, str) or re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", entry):
        return entry
    entry = entry.replace("\r", " ")
    return f"'{entry}" if entry.lstrip().startswith(("=", "+", "-", "@")) else entry


def _detected(path: Path, key: str, candidates: list[str]) -> str:
    if not path.is_file():  # a pipe can be read only once
        return "utf-8"
    with path.open("rb") as file:
        sample = b"".join(islice((line for line in file if not line.isascii() or 0 in line), TELLING_LINES))
    text = sample.decode(errors="replace")
    broken, foreign = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    if "\0" not in text and broken <= (0 if candidates else foreign / 2):
        return "utf-8"  # and a broken line is refused, where any other encoding would garble all the rest
    if candidates and 0 not in sample:
        name = next((each for each in candidates if "\ufffd" not in sample.decode(each, "replace")), None)
    else:
        import chardet

        sample = sample[: len(sample) // 4 * 4] if 0 in sample else sample  # whole characters of UTF-32
        name = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if name is None:
        raise InputError(f"{key}: {path} is not a text file. Save it as plain text in UTF-8.")
    if not name.lower().startswith("utf"):
        example = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", sample.decode(name, "replace"))
        _warn_once(
            f"{path} is not in UTF-8, and is read as {name}, as in {shown(example and example[0])}. "
            f"If that is wrong, {_advice(key)}"
        )
    return name


def _advice(key: str) -> str:
    option = "set data.encoding (in predict, --encoding) to the file's, or " if key == "data" else ""
    return f"{option}save the file in UTF-8."
