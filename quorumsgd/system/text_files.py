"""A text file as editors and spreadsheets save it."""

from pathlib import Path

from quorumsgd.errors import InputError


def read_text(path: Path, key: str) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with any kind of line end. `key` is what has named the file."""
    from bs4 import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}. Mend the path.") from None
    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    if decoded.contains_replacement_characters or "\0" in (text := decoded.unicode_markup or ""):
        raise InputError(f"{key}: {path} is not a text file. Save it as plain text in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
