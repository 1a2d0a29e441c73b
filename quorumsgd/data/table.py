from pathlib import Path
from typing import Literal

from quorumsgd.data.own_files import Fraction, hold_out, is_private
from quorumsgd.data.samples import Data
from quorumsgd.data.survey.sites import Sites
from quorumsgd.data.survey.tables import TableSites
from quorumsgd.data.table_reader import TableReader, samples_of
from quorumsgd.data.table_values import Missing
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import Count
from quorumsgd.system.text_files import Encoding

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
    named_index: bool = True,
    encoding: Encoding = None,
) -> Data | Sites:
    """Your table, with the targets in the column `label`. Every other column not in `ignore` is a feature."""
    reader = TableReader(
        label=label,
        header=header,
        decimal=decimal,
        missing=missing,
        ignore=_listed(ignore),
        categorical=_listed(categorical),
        keep_index=keep_index,
        standardise=standardise,
        standardise_targets=standardise_targets,
        classes=classes,
        regression=regression,
        encoding=encoding,
        named_index=named_index,
    )
    if is_private(path, private, test):
        return TableSites(path, test, test_fraction, regression, reader)
    sheet = reader.sheet(path)
    layout = reader.own_layout(sheet)
    read = layout.read(sheet)
    parts = hold_out(len(read.inputs), test_fraction, path) if test is None else None
    notes = reader.notes(layout, read, parts[0] if parts else None)
    samples, count = samples_of(read, notes), len(notes["classes"]) if "classes" in notes else None
    if parts:
        return Data(samples.some(parts[0]), samples.some(parts[1]), count, notes=notes)
    assert test is not None
    return Data(samples, reader.samples(reader.sheet(test), notes), count, notes=notes)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else names or []
