"""New rows of a table, encoded and scaled as the training's were."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from quorumsgd.data.sheet import Sheet
from quorumsgd.data.table_values import Flags, Label, Layout, scaled
from quorumsgd.errors import InputError, shown
from quorumsgd.inference.parts import MissingCells, Part, Reading
from quorumsgd.inference.sheets import GIVEN_ROWS, Sheets
from quorumsgd.record.model_card import ModelCard

log = logging.getLogger("quorumsgd")

MOST_ROWS, MOST_NUMBERS = 8192, 1 << 21  # in a batch
LOST_NONE = "Pandas reads its category None as missing, unless you pass keep_default_na=False."
AS_IN_TRAINING: dict[str, MissingCells] = {"refuse": "refuse", "drop": "skip", "mean": "mean", "median": "mean"}


def table_parts(card: ModelCard, source: Any, reading: Reading) -> Iterator[Part]:
    missing = reading.missing or AS_IN_TRAINING[card.reading.get("missing", "refuse")]
    notes = _with_fill(card) if missing == "mean" else card.preprocessing
    layout = Layout(notes["features"], "", None, "refuse", notes.get("categories", {}))
    words = [*layout.categories, *reading.keep]
    sheets = Sheets(layout.features, words, card.reading, reading.decimal, reading.encoding_after(card.reading))
    size = max(1, min(MOST_ROWS, MOST_NUMBERS // len(notes["mean"])))
    skipped, first_gap, filled = 0, "", set[str]()
    for whole, mark in sheets.read(source):
        whole = _with_words(whole, layout.categories)
        for start in range(0, len(whole.lines), size):
            sheet = whole.part(slice(start, start + size))
            inputs, gaps = layout.inputs(sheet, mark)
            is_skipped = np.logical_or.reduce(gaps) & (missing != "mean")
            if is_skipped.any():
                first_gap = first_gap or _first_gap(sheet, layout, gaps, is_skipped)
                if missing == "refuse":
                    raise InputError(f"{first_gap}\nFill it in, or set missing (--missing) to skip or mean.")
                inputs[is_skipped] = 0
                skipped += int(is_skipped.sum())
            if missing == "mean":
                filled |= {name for name, gap in zip(layout.features, gaps, strict=True) if gap.any()}
            beside = kept_columns(sheet, reading.keep)
            yield Part(torch.from_numpy(scaled(inputs, notes)), len(inputs), beside, is_skipped)
    for name in sorted(filled):
        if _may_have_lost_none(sheet, layout, name):
            log.warning(f"the column {shown(name)} has missing cells. {LOST_NONE}")
    if skipped:
        log.warning(f"{first_gap} In all, {skipped:,} such row{'s get' if skipped > 1 else ' gets'} no prediction.")


def kept_columns(sheet: Sheet, names: Sequence[str]) -> dict[str, Any]:
    """Whole numbers of a typed file have become floats, and are written without the point."""
    columns = {name: sheet.columns[sheet.index(name)] for name in names}
    return {
        name: column.astype(np.int64) if column.dtype != object and (column % 1 == 0).all() else column
        for name, column in columns.items()
    }


def _with_fill(card: ModelCard) -> Mapping[str, Any]:
    notes = card.preprocessing
    if "fill" not in notes and not card.reading.get("standardise", True):
        raise InputError("a run that did not standardise has no means. Fill the cells, or set --missing to skip.")
    return {"fill": notes["mean"], **notes}


def _with_words(sheet: Sheet, categories: Mapping[str, list[Label]]) -> Sheet:
    """Pandas takes the words True and False for numbers."""
    columns = list(sheet.columns)
    for name, known in categories.items():
        column = columns[index := sheet.index(name)]
        if column.dtype != object and {"true", "false"} & set(known):
            words = np.select([column == 1, column == 0], ["true", "false"], column.astype(str))
            columns[index] = words.astype(object)
    return replace(sheet, columns=columns)


def _first_gap(sheet: Sheet, layout: Layout, gaps: Sequence[Flags], incomplete: Flags) -> str:
    row = incomplete.argmax()
    name = next(name for name, gap in zip(layout.features, gaps, strict=True) if gap[row])
    text = f"{sheet.place(row)} has no value in the column {shown(name)}."
    return f"{text} {LOST_NONE}" if _may_have_lost_none(sheet, layout, name) else text


def _may_have_lost_none(sheet: Sheet, layout: Layout, name: str) -> bool:
    return sheet.path == GIVEN_ROWS and "none" in layout.categories.get(name, ())
