"""`quorumsgd predict`: writes predictions as CSV, a batch at a time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas

from quorumsgd.data.sheet import PARQUET
from quorumsgd.errors import InputError, shown
from quorumsgd.inference.parts import Reading
from quorumsgd.inference.trained_model import TrainedModel
from quorumsgd.system.files import replacing
from quorumsgd.system.text_files import for_spreadsheet

OTHER_FORMATS = (*PARQUET, ".xlsx", ".json", ".jsonl", ".npz", ".npy", ".safetensors", ".yaml")


def check_out(out: Path | None, source: Path) -> None:
    if not source.exists():
        raise InputError(f"there is no {source}. Mend the path.")
    if out is not None and out.is_file() and out.samefile(source):
        raise InputError(f"--out is {out}, which holds the samples. Name another file.")
    if out is not None and (out.suffix.lower() in OTHER_FORMATS or out.is_dir()):
        raise InputError(f"--out is {out}, and the predictions are CSV. Name a file such as predictions.csv.")


def write_predictions(model: TrainedModel, source: Path, reading: Reading, out: Path | None) -> int:
    """Return how many there are. The file appears only once it is whole."""
    count = 0
    with _opened(out) as file:
        for part, predicted in model.batches(source, reading):
            own = predicted.columns()
            for name in part.beside.keys() & own.keys():
                raise InputError(f"the output has a column {shown(name)} of its own. Leave it out of --keep.")
            columns = {for_spreadsheet(name): _as_text(column) for name, column in {**part.beside, **own}.items()}
            pandas.DataFrame(columns).to_csv(file, header=not count, index=False, lineterminator="\n")
            count += part.size
    return count


def _as_text(column: Any) -> Any:
    """No cell may be a formula."""
    if not isinstance(column, np.ndarray):
        return pandas.Series([for_spreadsheet(cell) for cell in column], dtype=object)
    if column.dtype != object:
        return column
    places, distinct = pandas.factorize(column, use_na_sentinel=False)
    return pandas.Series(np.array([for_spreadsheet(cell) for cell in distinct], object)[places], dtype=object)


@contextmanager
def _opened(out: Path | None) -> Iterator[IO[str]]:
    if out is None:
        yield sys.stdout
        return
    is_stream = out.is_symlink() or out.exists() and not out.is_file()  # such as /dev/stdout
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with (
            nullcontext(out) if is_stream else replacing(out) as draft,
            draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
