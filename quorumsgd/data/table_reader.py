"""A table's options, and how they turn one sheet into samples."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.data.cells import folded
from quorumsgd.data.samples import ArraySamples, Indices
from quorumsgd.data.sheet import Sheet, read_sheet
from quorumsgd.data.table_values import Label, Layout, Missing, Table, scaled
from quorumsgd.errors import InputError
from quorumsgd.system.text_files import Encoding

PANDAS_INDEX = "unnamed: 0"  # what pandas calls its own row numbers once it has read them back


@dataclass(frozen=True)
class TableReader:
    label: str
    header: bool | None
    decimal: str | None
    missing: Missing
    ignore: list[str]
    categorical: list[str]
    keep_index: bool
    standardise: bool
    standardise_targets: bool
    classes: int | None
    regression: bool
    encoding: Encoding
    named_index: bool

    def sheet(self, path: Path) -> Sheet:
        return read_sheet(path, self.label, self.header, self.encoding, self.named_index)

    def own_layout(self, sheet: Sheet) -> Layout:
        features = _features(sheet, [self.label, *self.ignore], self.keep_index)
        layout = Layout(features, self.label, self.decimal, self.missing, {})
        return replace(layout, categories=layout.find_categories(sheet, self.categorical))

    def layout(self, notes: dict[str, Any]) -> Layout:
        return Layout(notes["features"], self.label, self.decimal, self.missing, notes.get("categories", {}))

    def class_names(self, table: Table) -> list[Label] | None:
        return None if self.regression and not table.has_two_words else table.class_names(self.classes)

    def notes(self, layout: Layout, table: Table, trained: Indices | None) -> dict[str, Any]:
        """Take the classes and the scaling from one table."""
        notes = {"features": layout.features, **_scaling(table, trained, layout, self.standardise)}
        names = self.class_names(table)
        if names is not None:
            return notes | {"classes": names} | ({"spellings": table.spellings} if table.spellings else {})
        return notes | _target_scaling(table, trained) if self.standardise_targets else notes

    def samples(self, sheet: Sheet, notes: dict[str, Any]) -> ArraySamples:
        return samples_of(self.layout(notes).read(sheet), notes)


def samples_of(table: Table, notes: dict[str, Any]) -> ArraySamples:
    targets = table.targets(notes.get("classes"))
    if "target_mean" in notes:
        targets = (targets - notes["target_mean"]) / notes["target_std"]
    return ArraySamples(scaled(table.inputs, notes), targets)


def _features(sheet: Sheet, left_out: list[str], keep_index: bool) -> list[str]:
    """A column without a heading is no feature: it is empty, or it is the index that pandas and R write."""
    skipped = {sheet.index(name) for name in left_out}
    for index, heading in enumerate(sheet.header):
        if index and not heading and "".join(sheet.columns[index]).strip():
            raise InputError(f"data: column {index + 1} of {sheet.path} has values and no heading. Name or remove it.")
    features = [heading for index, heading in enumerate(sheet.header) if heading and index not in skipped]
    if not keep_index:  # in a sorted table, row numbers would give the labels away
        features = [name for name in features if folded(name).partition(".")[0] != PANDAS_INDEX]
    if not features:
        raise InputError(f"data: {sheet.path} has no column left for features. Add one, or shorten data.ignore.")
    return features


def _scaling(first: Table, trained: Indices | None, layout: Layout, standardise: bool) -> dict[str, Any]:
    """Take it from the training rows alone. A category's column stays 0 or 1."""
    basis, notes = first.inputs if trained is None else first.inputs[trained], dict[str, Any]()
    if layout.missing in ("mean", "median"):
        known = np.where(np.isnan(basis).all(axis=0), 0, basis)
        notes["fill"] = (np.nanmean if layout.missing == "mean" else np.nanmedian)(known, axis=0).tolist()
        basis = np.where(np.isnan(basis), notes["fill"], basis)
    is_scaled = standardise & ~layout.is_one_hot
    notes["mean"] = (basis.mean(axis=0) * is_scaled).tolist()
    notes["std"] = np.where(is_scaled & (np.ptp(basis, axis=0) > 0), basis.std(axis=0), 1).tolist()
    return notes | ({"categories": layout.categories} if layout.categories else {})


def _target_scaling(first: Table, trained: Indices | None) -> dict[str, float]:
    targets = first.targets(None)[slice(None) if trained is None else trained]
    return {"target_mean": float(targets.mean()), "target_std": float(targets.std()) or 1.0}
