from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from quorumsgd.data.cells import folded
from quorumsgd.data.own_files import Fraction, hold_out, is_private, path_of
from quorumsgd.data.samples import ArraySamples, Data, Indices, ServersTest
from quorumsgd.data.sheet import Sheet, read_sheet
from quorumsgd.data.table_values import Layout, Missing, Table, scaled
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count

PANDAS_INDEX = "unnamed: 0"  # what pandas calls its own row numbers once it has read them back
Names = list[str] | str | None


@DATASETS.register("csv", "table", "parquet")
def table(
    path: Path,
    label: str = "label",
    regression: bool = False,
    test: Path | None = None,
    test_fraction: Fraction = 0.2,
    private: bool = False,
    ignore: Names = None,
    decimal: Literal[".", ","] | None = None,
    standardise: bool = True,
    classes: Count | None = None,
    header: bool | None = None,
    missing: Missing = "refuse",
    categorical: Names = None,
    standardise_targets: bool = False,
    keep_index: bool = False,
    servers_test: ServersTest | None = None,
) -> Data:
    """Your table, with the targets in the column `label`. Every other column is a feature, unless in `ignore`."""
    private = is_private(path, private, test, servers_test)

    def from_file(file: Path, notes: dict[str, Any]) -> ArraySamples:
        layout = Layout(notes["features"], label, decimal, missing, notes.get("categories", {}))
        return _samples(layout.read(read_sheet(file, label, header)), notes)

    if servers_test:
        own = from_file(path_of(path, servers_test.rank), servers_test.notes)
        return Data(None, own, servers_test.classes, lambda rank: own, servers_test.notes)
    sheet = read_sheet(test if private and test else path, label, header)
    layout = Layout(_features(sheet, [label, *_listed(ignore)], keep_index), label, decimal, missing, {})
    layout = replace(layout, categories=layout.find_categories(sheet, _listed(categorical)))
    first = layout.read(sheet)
    trained, tested = hold_out(len(first.inputs), test_fraction, path) if test is None else (None, None)
    notes = {"features": layout.features, **_scaling(first, trained, layout, standardise)}
    names = None if regression and not first.has_two_words else first.class_names(classes)
    if names is not None:
        notes["classes"] = names
        notes |= {"spellings": first.spellings} if first.spellings else {}
    elif standardise_targets:
        notes |= _target_scaling(first, trained)
    count = None if names is None else len(names)
    if private:
        return Data(None, _samples(first, notes), count, lambda rank: from_file(path_of(path, rank), notes), notes)
    testing = _samples(first, notes, tested) if test is None else from_file(test, notes)
    return Data(_samples(first, notes, trained), testing, count, notes=notes)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else names or []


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


def _samples(read: Table, notes: dict[str, Any], rows: Indices | None = None) -> ArraySamples:
    targets = read.targets(notes.get("classes"))
    if "target_mean" in notes:
        targets = (targets - notes["target_mean"]) / notes["target_std"]
    return ArraySamples(scaled(read.inputs, notes), targets, rows)
