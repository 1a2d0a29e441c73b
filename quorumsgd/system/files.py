"""Writes that a crash cannot leave half done, and JSON that every parser accepts."""

import json
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quorumsgd.errors import RunError


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return JSON in which a non-finite number is null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quorumsgd"


def sync(path: Path) -> None:
    """Force a file's content, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it has been written in full."""
    draft = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with writing(path), replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def writing(path: Path, also: type[Exception] = OSError) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into an error that says what to do."""
    try:
        yield
    except (OSError, also) as error:
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}.\n"
            "What was saved before is intact. Free some space or mend the folder, then add --resume."
        ) from None
