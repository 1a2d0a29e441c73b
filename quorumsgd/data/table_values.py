"""A sheet's columns as a model's inputs and targets: numbers, categories, missing values and labels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.cells import MISSING, Column, distinct_cells, folded, is_number, numbers
from quorumsgd.data.sheet import Sheet
from quorumsgd.errors import InputError, shown

log = logging.getLogger("quorumsgd")

Label = float | str
Missing = Literal["refuse", "drop", "mean", "median"]
Flags = NDArray[np.bool_]
MOST_CATEGORIES = 50  # of a column that the config does not name
MOST_INPUTS = 1 << 31
SQUASHED_FROM, MOST_LOG = 3, 10  # deviations, and the most that is added to them


@dataclass(frozen=True)
class Table:
    sheet: Sheet
    rows: NDArray[np.intp]  # those of the sheet that are kept
    inputs: NDArray[np.float64]  # NaN where one is to be filled in
    labels: list[Label | None]  # the different ones
    places: NDArray[np.intp]  # of each row's label among those
    spellings: dict[str, str]  # of the labels that the file writes otherwise than in their folded form

    @property
    def has_two_words(self) -> bool:
        """Labels such as yes and no, which even a regression can take only as 0 and 1."""
        return len(labels := set(self.labels) - {None}) == 2 and all(isinstance(label, str) for label in labels)

    def class_names(self, classes: int | None) -> list[Label] | None:
        """Return the classes in order, or None if the labels are real numbers."""
        if classes is not None:
            return list(range(classes))
        distinct = {self.labels[place] for place in np.unique(self.places)}
        numeric = sorted(label for label in distinct if isinstance(label, float))
        if len(numeric) == len(distinct) and not all(label.is_integer() for label in numeric):
            return None
        if len(distinct) > max(50, len(self.rows) // 2):
            raise InputError(
                f"data: {len(self.rows)} rows of {self.sheet.path} have {len(distinct)} different labels.\n"
                "Set loss to mse for regression, or set data.label to the column with the classes."
            )
        whole = [int(label) if label.is_integer() else label for label in numeric]
        return [*whole, *sorted(label for label in distinct if isinstance(label, str))]

    def targets(self, names: list[Label] | None) -> NDArray[Any]:
        index: dict[Label | None, int] = {name: position for position, name in enumerate(names or ())}
        known = [label if isinstance(label, float) else None for label in self.labels]
        targets = np.array(known if names is None else list(map(index.get, self.labels)), np.float64)[self.places]
        if len(wrong := np.flatnonzero(np.isnan(targets))):
            wanted = "a number" if names is None else f"one of the classes {shown(names)}"
            place, label = self.sheet.place(self.rows[wrong[0]]), self.labels[self.places[wrong[0]]]
            raise InputError(f"data: {place} has the label {shown(label)}. Make it {wanted}.")
        return targets if names is None else targets.astype(np.int64)


@dataclass(frozen=True)
class Layout:
    features: list[str]
    label: str
    decimal: str | None
    missing: Missing
    categories: dict[str, list[Label]]  # of the features that are one-hot encoded
    _warned_of: set[tuple[object, str]] = field(default_factory=set, compare=False)  # a file may come in parts

    @property
    def sources(self) -> list[str]:
        """The feature that each input comes from."""
        return [name for name in self.features for _ in self.categories.get(name, [0])]

    @property
    def is_one_hot(self) -> Flags:
        return np.array([name in self.categories for name in self.sources], bool)

    def find_categories(self, sheet: Sheet, named: list[str]) -> dict[str, list[Label]]:
        """A column of a few words is categorical. One that mixes words and numbers is only if the config says so."""
        asked, mark, found = {sheet.index(name) for name in named}, self._mark(sheet), {}
        for name in self.features:
            column = sheet.columns[index := sheet.index(name)]
            if index not in asked and (column.dtype != object or is_number(column[0])):
                continue
            values = set(_labels(column, mark)[0]) - {None}
            is_few = 0 < len(values) <= min(MOST_CATEGORIES, max(2, len(column) // 2))
            if index in asked or is_few and not any(is_number(str(value)) for value in values):
                found[name] = sorted((value for value in values if value is not None), key=str)
        if (inputs := len(sheet.lines) * sum(map(len, found.values()))) > MOST_INPUTS:
            raise InputError(
                f"data: one-hot columns of {sheet.path} take {inputs:,} numbers. Shorten data.categorical."
            )
        return found

    def read(self, sheet: Sheet) -> Table:
        mark = self._mark(sheet)
        inputs, gaps = self.inputs(sheet, mark)
        column = sheet.columns[sheet.index(self.label)]
        labels, places = _labels(column, mark)
        unlabelled = np.array([label is None for label in labels])[places]
        incomplete = np.logical_or.reduce([unlabelled, *gaps])
        if self.missing == "refuse" and incomplete.any():
            raise self._refusal(sheet, incomplete, gaps)
        rows = np.flatnonzero(~(incomplete if self.missing == "drop" else unlabelled))
        if dropped := len(places) - len(rows):
            log.warning(f"{dropped:,} of the {len(places):,} rows of {sheet.path} lack a value, and are dropped.")
        if not len(rows):
            raise InputError(f"data: every row of {sheet.path} lacks a value. Add empty columns to data.ignore.")
        return Table(sheet, rows, np.ascontiguousarray(inputs[rows]), labels, places[rows], _spellings(column, labels))

    def inputs(self, sheet: Sheet, mark: str) -> tuple[NDArray[np.float64], tuple[Flags, ...]]:
        """Return each row's inputs before any scaling, and for each feature which cells are missing."""
        blocks, gaps = zip(*(self._feature(sheet, name, mark) for name in self.features), strict=True)
        return np.vstack(blocks, dtype=np.float64).T, gaps

    def _mark(self, sheet: Sheet) -> str:
        return self.decimal or sheet.decimal_mark(map(sheet.index, [*self.features, self.label]))

    def _feature(self, sheet: Sheet, name: str, mark: str) -> tuple[NDArray[Any], Flags]:
        """Return a row for each input that the column gives, and which cells are missing."""
        column = sheet.columns[sheet.index(name)]
        if name in self.categories:
            return self._one_hot(sheet, name, *_labels(column, mark))
        values = numbers(column, mark)
        if len(gaps := np.flatnonzero(np.isnan(values))):
            cells, places = distinct_cells(column[gaps])
            if words := [place for place, cell in enumerate(cells) if folded(cell) not in MISSING]:
                raise InputError(
                    f"data: {sheet.place(gaps[np.argmax(places == words[0])])} has {shown(cells[words[0]])} in the "
                    f"column {shown(name)}, which is not a number with the decimal mark '{mark}'.\n"
                    "Mend or remove the row, or add the column to data.ignore or data.categorical."
                )
        return values, np.isnan(values)

    def _one_hot(
        self, sheet: Sheet, name: str, values: list[Label | None], places: NDArray[np.intp]
    ) -> tuple[Flags, Flags]:
        index: dict[Label | None, int] = {value: place for place, value in enumerate(self.categories[name])}
        unknown = [value for value in values if value is not None and value not in index]
        if unknown and (sheet.path, name) not in self._warned_of:
            self._warned_of.add((sheet.path, name))
            log.warning(f"the column {shown(name)} of {sheet.path} has {shown(unknown)}, which count as no category.")
        codes = np.array([index.get(value, -1) for value in values])[places]
        return codes == np.arange(len(index))[:, None], np.array([value is None for value in values])[places]

    def _refusal(self, sheet: Sheet, incomplete: Flags, gaps: tuple[Flags, ...]) -> InputError:
        row = incomplete.argmax()
        name = next((name for name, gap in zip(self.features, gaps, strict=True) if gap[row]), self.label)
        cell = shown(str(sheet.columns[sheet.index(name)][row]))
        lack = f"no label, only {cell}" if name == self.label else f"{cell} in the column {shown(name)}"
        return InputError(
            f"data: {sheet.place(row)} has {lack}. In all, {incomplete.sum():,} of {len(incomplete):,} rows lack a "
            "value.\nMend them, or set data.missing to drop, mean or median."
        )


def scaled(inputs: NDArray[np.float64], notes: Mapping[str, Any]) -> NDArray[np.float32]:
    """Return the inputs as the model takes them."""
    filled = np.where(np.isnan(inputs), notes["fill"], inputs) if "fill" in notes else inputs
    standard = (filled - notes["mean"]) / notes["std"]
    if "squashed" in notes:
        standard[:, notes["squashed"]] = _squashed(standard[:, notes["squashed"]])
    return np.asarray(standard, np.float32, order="C")


def _squashed(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Far values keep their order, and stay small enough to train on."""
    beyond = np.maximum(np.abs(values) - SQUASHED_FROM, 0)
    tails = np.sign(values) * np.minimum(np.log1p(beyond), MOST_LOG)
    return np.asarray(np.clip(values, -SQUASHED_FROM, SQUASHED_FROM) + tails)


def labels_in(sheet: Sheet, label: str, decimal: str | None) -> list[Label]:
    """Return the different ones, without a look at the other columns."""
    index = sheet.index(label)
    labels = _labels(sheet.columns[index], decimal or sheet.decimal_mark([index], usual="."))[0]
    return [each for each in labels if each is not None]


def _spellings(column: Column, labels: list[Label | None]) -> dict[str, str]:
    """Predictions name a class as most rows do."""
    if not any(isinstance(label, str) for label in labels):
        return {}
    cells, places = distinct_cells(column)
    rarest_first = np.argsort(np.bincount(places), kind="stable")
    commonest = {label: cells[at] for at in rarest_first if isinstance(label := labels[at], str)}
    return {label: cell for label, cell in sorted(commonest.items()) if label != cell}


def _labels(column: Column, mark: str) -> tuple[list[Label | None], NDArray[np.intp]]:
    """Return the different cells as numbers or names, or None if missing, and each row's place among them."""
    cells, places = distinct_cells(column)
    values = numbers(np.array(cells, object), mark).tolist()
    names = (value if value == value else folded(cell) for cell, value in zip(cells, values, strict=True))
    return [None if name in MISSING else name for name in names], places
