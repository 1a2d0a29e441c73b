import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.own_files import Fraction, hold_out, is_private, path_of
from quorumsgd.data.samples import ArraySamples, Data, Indices, Pixels, ServersTest, check_labels
from quorumsgd.errors import InputError, shown
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count

log = logging.getLogger("quorumsgd")

LARGE_INPUT = 100
TRAIN_NAMES = (("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"))
TEST_NAMES = (("x_test", "y_test"), ("test_images", "test_labels"))


class Arrays(NamedTuple):
    inputs: NDArray[Any]
    targets: NDArray[Any]
    source: str


@DATASETS.register("npz")
def npz(
    path: Path,
    regression: bool = False,
    test: Path | None = None,
    test_fraction: Fraction = 0.2,
    private: bool = False,
    classes: Count | None = None,
    servers_test: ServersTest | None = None,
) -> Data:
    """Your arrays in an .npz file: `x_train`, `y_train`, `x_test` and `y_test`, or just `x` and `y`."""
    private = is_private(path, private, test, servers_test)
    if servers_test:
        testing: Arrays | None = _read(path_of(path, servers_test.rank), TRAIN_NAMES)
    else:
        testing = _read(test, TEST_NAMES + TRAIN_NAMES) if test else _find(path, TEST_NAMES)
    first = testing if private and testing else _read(path, TRAIN_NAMES)
    names = np.unique(first.targets) if first.targets.dtype.kind == "U" else None
    if servers_test:
        classes, named = servers_test.classes, servers_test.notes.get("classes")
        names = None if named is None else np.array(named)
    elif regression or first.targets.dtype.kind == "f":
        classes = None
    elif classes is None:
        classes = _class_count(first) if names is None else len(names)

    def samples(arrays: Arrays, rows: Indices | None = None) -> ArraySamples:
        if (arrays.inputs.shape[1:], _is_image(arrays)) != (first.inputs.shape[1:], _is_image(first)):
            kinds = [f"{each.inputs.dtype} {each.inputs.shape[1:]} in {each.source}" for each in (arrays, first)]
            raise InputError(f"data: the samples are {kinds[0]}, but {kinds[1]}. Give them one shape and type.")
        return ArraySamples(arrays.inputs, _targets(arrays, names, classes), rows)

    notes = {} if names is None else {"classes": names.tolist()}
    if testing is None:
        trained, tested = hold_out(len(first.targets), test_fraction, path)
        data = Data(samples(first, trained), samples(first, tested), classes, notes=notes)
    elif private:
        data = Data(
            None, samples(testing), classes, lambda rank: samples(_read(path_of(path, rank), TRAIN_NAMES)), notes
        )
    else:
        data = Data(samples(first), samples(testing), classes, notes=notes)
    channels = first.inputs.shape[1] if _is_image(first) else 0
    if not channels:
        _warn_of_raw_pixels(first)
    return data.as_images(Pixels((0.5,) * channels, (0.25,) * channels)) if channels else data


def _is_image(arrays: Arrays) -> bool:
    return arrays.inputs.dtype == np.uint8 and arrays.inputs.ndim == 4


def _warn_of_raw_pixels(arrays: Arrays) -> None:
    """They may as well be tokens or counts, so they stay as they are."""
    some = arrays.inputs[:256]
    is_like_pixels = some.dtype == np.uint8 or some.dtype.kind == "f" or some.ndim > 2
    if is_like_pixels and (largest := float(np.abs(some).max())) > LARGE_INPUT:
        log.warning(
            f"the inputs in {arrays.source} reach {largest:g}, and are not scaled. Scale them yourself, or save images "
            "as uint8 of the shape (samples, height, width)."
        )


def _class_count(arrays: Arrays) -> int:
    count, used = int(arrays.targets.max()) + 1, len(np.unique(arrays.targets))
    if count > 2 * used + 1:
        raise InputError(
            f"data: sample {arrays.targets.argmax()} of {arrays.source} has the label {count - 1}, but only {used} "
            f"labels occur.\nMend it, set data.classes to {count}, or set loss to mse for regression."
        )
    return max(count, 1)


def _targets(arrays: Arrays, names: NDArray[Any] | None, classes: int | None) -> NDArray[Any]:
    targets = arrays.targets
    if (targets.dtype.kind == "U") != (names is not None) or names is not None and classes is None:
        raise InputError(f"data: the labels in {arrays.source} must be numbers for regression, and alike in all files.")
    if names is not None:
        if len(unknown := np.flatnonzero(~np.isin(targets, names))):
            label = shown(str(targets[unknown[0]]))
            raise InputError(f"data: sample {unknown[0]} of {arrays.source} has the unknown label {label}. Mend it.")
        return np.searchsorted(names, targets)
    if classes is None:
        return targets.astype(np.float32)
    check_labels(targets, classes, arrays.source)
    return targets.astype(np.int64)


def _read(path: Path, pairs: tuple[tuple[str, str], ...]) -> Arrays:
    if arrays := _find(path, pairs):
        return arrays
    with zipfile.ZipFile(path) as archive:
        held = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
    raise InputError(f"data: {path} holds the arrays {held}. Save them as x and y: np.savez(path, x=..., y=...).")


def read_inputs(path: Path) -> NDArray[Any]:
    """Read samples to predict for: an .npy file, or the test inputs, `x` or the only array of an .npz file."""
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path, mmap_mode="r"))
        with zipfile.ZipFile(path) as archive:
            members = _members(archive)
            known = [inputs for inputs, _ in (*TEST_NAMES, *TRAIN_NAMES[::-1]) if inputs in members]
            if known or len(members) == 1:
                return _array(path, archive, members[next(iter(known or members))])
    raise InputError(f"data: {path} holds the arrays {', '.join(members)}. Save the inputs: np.savez(path, x=...).")


def _channels_first(inputs: NDArray[Any]) -> NDArray[Any]:
    """Leave all but images as they are."""
    if inputs.dtype == np.uint8 and inputs.ndim == 3:
        return inputs[:, None]
    if inputs.dtype == np.uint8 and inputs.ndim == 4 and inputs.shape[1] > 4 >= inputs.shape[3]:
        return inputs.transpose(0, 3, 1, 2)
    return inputs


def check_finite(array: NDArray[Any], source: object) -> None:
    step = max(1, 2**22 // max(1, array[0].size))
    for start in range(0, len(array) if array.dtype.kind == "f" else 0, step):
        finite = np.isfinite(array[start : start + step])
        if not finite.all():
            raise InputError(f"data: sample {start + np.argwhere(~finite)[0, 0]} of {source} has NaN or Inf. Mend it.")


def _find(path: Path, pairs: tuple[tuple[str, str], ...]) -> Arrays | None:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        pair = next((pair for pair in pairs if members.keys() >= set(pair)), None)
        if pair is None:
            return None
        inputs, targets = (_array(path, archive, members[name]) for name in pair)
    return _checked(Arrays(inputs, np.array(targets), f"{path} ({', '.join(pair)})"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and numpy each have errors of their own
        problem = getattr(error, "strerror", None) or error
        raise InputError(f"data: cannot read {path}: {problem}. Name an .npz file of plain arrays.") from None


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}


def _array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    """Map an uncompressed array instead of loading it, so that all processes share the pages that they read."""
    with archive.open(member) as file:
        if member.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            if not dtype.hasobject and shape and all(shape):
                name_length, extra_length = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26).tolist()
                offset = member.header_offset + 30 + name_length + extra_length + file.tell()
                return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _checked(arrays: Arrays) -> Arrays:
    inputs, targets, source = arrays
    if not inputs.ndim or not targets.ndim or len(inputs) != len(targets) or not inputs.size:
        raise InputError(
            f"data: {source} have the shapes {inputs.shape} and {targets.shape}. Give each sample a target."
        )
    if inputs.dtype.kind not in "biuf" or targets.dtype.kind not in "biufUS":
        raise InputError(f"data: {source} have the types {inputs.dtype} and {targets.dtype}. Save numbers.")
    check_finite(inputs, source)
    check_finite(targets, source)
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    return Arrays(_channels_first(inputs), targets.astype(str) if targets.dtype.kind == "S" else targets, source)
