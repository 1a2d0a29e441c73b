import json
import logging
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from quorumsgd.data.own_files import Fraction, hold_out, is_private
from quorumsgd.data.samples import ArraySamples, Data, Pixels, Samples, check_labels
from quorumsgd.data.survey.agreement import Agreement, Disagreement
from quorumsgd.data.survey.made_up import MADE_UP, made_up_inputs, made_up_targets
from quorumsgd.data.survey.site_files import SiteFiles, Trained
from quorumsgd.data.survey.sites import Sites, Summaries, check_spelled_alike, class_count
from quorumsgd.data.survey.summary import Name, Summary, tallied_numbers, target_facts
from quorumsgd.data.target_moments import target_columns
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
) -> Data | Sites:
    """Your arrays in an .npz file: `x_train`, `y_train`, `x_test` and `y_test`, or just `x` and `y`."""
    if is_private(path, private, test):
        return ArraySites(path, test, test_fraction, regression, classes)
    testing = _read(test, TEST_NAMES + TRAIN_NAMES) if test else _find(path, TEST_NAMES)
    first = _read(path, TRAIN_NAMES)
    names = np.unique(first.targets) if first.targets.dtype.kind == "U" else None
    if regression or first.targets.dtype.kind == "f":
        classes = None
    elif classes is None:
        classes = _class_count(first) if names is None else len(names)

    def samples(arrays: Arrays) -> ArraySamples:
        if (arrays.inputs.shape[1:], _is_image(arrays)) != (first.inputs.shape[1:], _is_image(first)):
            kinds = [f"{each.inputs.dtype} {each.inputs.shape[1:]} in {each.source}" for each in (arrays, first)]
            raise InputError(f"data: the samples are {kinds[0]}, but {kinds[1]}. Give them one shape and type.")
        return ArraySamples(arrays.inputs, _targets(arrays, names, classes))

    whole, notes = samples(first), {} if names is None else {"classes": names.tolist()}
    _warn_of_raw_pixels(first)
    if testing is not None:
        return _with_pixels(Data(whole, samples(testing), classes, notes=notes))
    trained, tested = hold_out(len(whole), test_fraction, path)
    return _with_pixels(Data(whole.some(trained), whole.some(tested), classes, notes=notes))


@dataclass
class ArraySites(SiteFiles[Arrays]):
    classes: int | None

    def _read(self, path: Path, is_test: bool) -> Arrays:
        arrays = _read(path, TEST_NAMES + TRAIN_NAMES if is_test else TRAIN_NAMES)
        if not is_test:
            _warn_of_raw_pixels(arrays)
        return arrays

    def _tests_inside(self, path: Path) -> Arrays | None:
        return _find(path, TEST_NAMES)

    def _summarise(self, content: Arrays, trained: Trained) -> Summary:
        targets = content.targets
        rows = trained(len(targets))
        if self._has_classes(content):
            facts: dict[str, Any] = {"labels": tallied_numbers(_whole(targets), _whole(targets[rows]))}
        else:
            facts = target_facts(target_columns(ArraySamples(content.inputs, _targets(content, None, None), rows)))
        return Summary(samples=len(rows), form=self._form(content), **facts)

    def _has_classes(self, arrays: Arrays) -> bool:
        return not self.regression and arrays.targets.dtype.kind != "f"

    def _form(self, arrays: Arrays) -> str:
        inputs = "images" if _is_image(arrays) else "fractions" if arrays.inputs.dtype.kind == "f" else "whole numbers"
        targets = "numbers"
        if self._has_classes(arrays):
            targets = "named classes" if arrays.targets.dtype.kind == "U" else "numbered classes"
        return json.dumps({"x": [inputs, *arrays.inputs.shape[1:]], "y": [targets, *arrays.targets.shape[1:]]})

    def _labels(self, content: Arrays) -> Collection[Name]:
        return np.unique(_whole(content.targets)).tolist() if self._has_classes(content) else ()

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        if names is None:
            return {"classes": None, "notes": {}}
        if json.loads(next(iter(summaries.values())).form)["y"][0] == "named classes":
            words = [name for name in names if isinstance(name, str)]
            check_spelled_alike(summaries, words)
            return {"classes": len(words), "notes": {"classes": words}}
        count = class_count(summaries, f, names, self._central_labels() if self.has_central_test else ())
        used = sum(isinstance(name, int) and 0 <= name < count for name in names)
        if self.classes is None and count > 2 * used + 1:
            raise Disagreement(
                f"data: the sites' labels run up to {count - 1}, but only {used} occur.\n"
                f"Mend them, set data.classes to {count}, or set loss to mse for regression."
            )
        return {"classes": self.classes or count, "notes": {}}

    def _samples(self, content: Arrays, agreement: Agreement) -> ArraySamples:
        """A test set's numbers may be of another type than those for training."""
        form = self._form(content)
        if agreement.form and _inputs_of(form) != _inputs_of(agreement.form):
            raise InputError(
                f"data: the samples in {content.source} are {form}, and the job's are {agreement.form}. "
                "Give them one shape and type."
            )
        names = np.array(agreement.notes["classes"]) if "classes" in agreement.notes else None
        return ArraySamples(content.inputs, _targets(content, names, agreement.classes))

    def _made_up(self, agreement: Agreement) -> Samples:
        form = json.loads(agreement.form)
        (kind, *shape), (_, *target_shape) = form["x"], form["y"]
        dtype = {"images": np.uint8, "fractions": np.float32}.get(kind, np.int64)
        targets = made_up_targets([MADE_UP, *target_shape], agreement, agreement.classes is not None)
        return ArraySamples(made_up_inputs([MADE_UP, *shape], dtype), targets)

    def _finished(self, data: Data) -> Data:
        return _with_pixels(data)


def _inputs_of(form: str) -> tuple[bool, list[int]]:
    kind, *shape = json.loads(form)["x"]
    return kind == "images", shape


def _whole(labels: NDArray[Any]) -> NDArray[Any]:
    return labels if labels.dtype.kind == "U" else labels.astype(np.int64)


def _with_pixels(data: Data) -> Data:
    inputs = data.trial_batch(1).inputs
    channels = inputs.shape[1] if inputs.dtype == torch.uint8 and inputs.ndim == 4 else 0
    return data.as_images(Pixels((0.5,) * channels, (0.25,) * channels)) if channels else data


def _is_image(arrays: Arrays) -> bool:
    return arrays.inputs.dtype == np.uint8 and arrays.inputs.ndim == 4


def _warn_of_raw_pixels(arrays: Arrays) -> None:
    """They may as well be tokens or counts, so they stay as they are."""
    if _is_image(arrays):
        return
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
