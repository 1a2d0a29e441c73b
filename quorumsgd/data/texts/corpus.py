"""A file's tokens, mapped from disk. Those of a long file are kept, so that it is tokenized once."""

import fcntl
import json
import logging
import shutil
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from quorumsgd.data.samples import IGNORED, Indices
from quorumsgd.data.texts.forms import HEAD_OF_KIND, RUNNING, Example
from quorumsgd.data.texts.labels import Label
from quorumsgd.errors import InputError
from quorumsgd.system.files import cache_home, sync
from quorumsgd.version import __version__

log = logging.getLogger("quorumsgd")

LONG_BYTES = 1 << 20
FACTS, PARTS = "facts.json", ("tokens", "answers")


class Runs(NamedTuple):
    """Lists of numbers, end to end."""

    values: NDArray[np.int32]
    starts: Indices  # and the end of the last

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Runs":
        values = np.array([value for each in lists for value in each], np.int32)
        return cls(values, np.array([0, *accumulate(map(len, lists))]))

    def lengths(self, rows: Indices) -> Indices:
        return self.starts[rows + 1] - self.starts[rows]

    def padded(self, rows: Indices, padding: int) -> NDArray[np.int64]:
        lengths = self.lengths(rows)
        places = np.arange(lengths.max(initial=0))
        is_real = places < lengths[:, None]
        matrix = np.full(is_real.shape, padding, np.int64)
        matrix[is_real] = self.values[(self.starts[rows, None] + places)[is_real]]
        return matrix


class Corpus(NamedTuple):
    path: Path
    kind: str
    tokens: Runs
    answers: Runs  # tokens, or else places among the labels
    labels: dict[Label, int]  # as they are spelled, each with its count
    cut: int  # samples that were longer than the length
    dropped: int  # of those, the ones that had nothing left to learn

    @property
    def size(self) -> int:
        return len(self.tokens.starts) - 1


def corpus_of(path: Path, kind: str, examples: Iterable[Example], settings: Callable[[], str]) -> Corpus:
    """`settings` gives all that the examples depend on, besides the file."""
    try:
        if path.is_file() and path.stat().st_size >= LONG_BYTES and (home := _home()):
            return _kept(path, kind, examples, home / _digest(f"{path.resolve()} {settings()} {__version__}"))
        with tempfile.TemporaryDirectory() as folder:  # a map outlives its file
            _write(Path(folder), kind, examples, "")
            return _mapped(Path(folder), path, kind)
    except OSError as error:
        raise InputError(
            f"data: cannot store the tokens of {path}: {error}.\n"
            "Free some space, or point XDG_CACHE_HOME and TMPDIR at another disk."
        ) from None


def _home() -> Path | None:
    home = cache_home() / "tokens"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)  # the tokens give the text away
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        log.warning(f"cannot write to {home} ({error.strerror}), so each start tokenizes anew. Set XDG_CACHE_HOME.")
        return None
    return home


def _kept(path: Path, kind: str, examples: Iterable[Example], folder: Path) -> Corpus:
    """A file that has changed takes the place of its earlier tokens."""
    content = blake3().update_mmap(path).hexdigest()
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other processes wait here, and then find the tokens
        if not _holds(folder, content):
            log.info(f"tokenizing {path}. Later runs find the tokens in {folder}.")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _write(folder, kind, examples, content)
        return _mapped(folder, path, kind)


def _holds(folder: Path, content: str) -> bool:
    try:
        facts = json.loads((folder / FACTS).read_bytes())
        return bool(facts["content"] == content and facts["bytes"] == _sizes(folder))
    except (OSError, ValueError, KeyError):
        return False


def _write(folder: Path, kind: str, examples: Iterable[Example], content: str) -> None:
    """The facts come last, so a folder that has them is whole."""
    places: dict[Label, int] = {}
    labels, cut, dropped = Counter[Label](), 0, 0
    starts = {name: array("q", [0]) for name in PARTS}
    with ExitStack() as opened:
        files = {name: opened.enter_context((folder / name).open("wb")) for name in PARTS}
        for tokens, given, is_cut in examples:
            answers: Sequence[Any] = given
            if kind in HEAD_OF_KIND:
                labels.update(label for label in given if label is not None)
                answers = [IGNORED if label is None else places.setdefault(label, len(places)) for label in given]
            cut += is_cut
            if kind != RUNNING and all(answer == IGNORED for answer in answers):
                dropped += is_cut
                continue
            for name, values in zip(PARTS, (tokens, answers), strict=True):
                files[name].write(array("i", values))
                starts[name].append(starts[name][-1] + len(values))
    for name in PARTS:
        (folder / f"{name}-starts").write_bytes(starts[name])
    for file in folder.iterdir() if content else ():
        sync(file)
    facts = {
        "content": content,
        "bytes": _sizes(folder),
        "labels": list(labels.items()),
        "cut": cut,
        "dropped": dropped,
    }
    (folder / FACTS).write_text(json.dumps(facts))


def _mapped(folder: Path, path: Path, kind: str) -> Corpus:
    def mapped(name: str, dtype: type) -> NDArray[Any]:
        file = folder / name
        return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)

    facts = json.loads((folder / FACTS).read_bytes())
    tokens, answers = (Runs(mapped(name, np.int32), mapped(f"{name}-starts", np.int64)) for name in PARTS)
    return Corpus(path, kind, tokens, answers, dict(facts["labels"]), facts["cut"], facts["dropped"])


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != FACTS}


def _digest(text: str) -> str:
    return blake3(text.encode(errors="surrogateescape")).hexdigest()[:32]
