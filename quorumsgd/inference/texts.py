"""New texts, tokenized as the training's were."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quorumsgd.data.cells import folded
from quorumsgd.data.sheet import PARQUET
from quorumsgd.data.text import JSON_LINES, TABLES, Documents, json_record, tokenized
from quorumsgd.errors import InputError, shown
from quorumsgd.inference.parts import Part, Reading, as_path
from quorumsgd.inference.sheets import BLOCK_BYTES, Sheets
from quorumsgd.inference.tables import kept_columns
from quorumsgd.record.model_card import ModelCard
from quorumsgd.system.text_files import text_blocks

FILES = (*TABLES, *PARQUET, *JSON_LINES, ".txt")
Record = tuple[str, Mapping[str, Any]]  # a text, and what is kept beside it


def text_parts(card: ModelCard, tokenizer: Any, source: Any, reading: Reading) -> Iterator[Part]:
    notes, continues = card.preprocessing, card.output == "next token"
    records = _records(source, card.reading.get("field", "text"), reading)
    while some := list(islice(records, 1 if continues else card.batch)):
        texts, beside = [text for text, _ in some], {name: [kept[name] for _, kept in some] for name in reading.keep}
        if continues:
            yield Part(_last_tokens(tokenizer, texts[0], notes["length"]), 1, beside)
            continue
        padding = notes["pad_token_id"]
        documents = Documents(tokenized(tokenizer, texts, notes["length"], padding), np.zeros(len(texts)), padding)
        yield Part(documents.batch(np.arange(len(texts))).inputs, len(texts), beside)


def _last_tokens(tokenizer: Any, text: str, length: int) -> torch.Tensor:
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not tokens:
        raise InputError(f"the text {shown(text)} has no tokens to continue. Remove it.")
    return torch.tensor([tokens[-length:]])


def _records(source: Any, field: str, reading: Reading) -> Iterator[Record]:
    """A string is a text, unless it is the name of a file."""
    if isinstance(source, str) and not _names_a_file(source):
        source = [source]
    path = as_path(source)
    if hasattr(source, "columns") or path and path.suffix.lower() in (*TABLES, *PARQUET):
        for sheet, _ in Sheets([field], [field, *reading.keep], {}, ".").read(source):
            texts, kept = sheet.columns[sheet.index(field)], kept_columns(sheet, reading.keep)
            yield from ((str(text), {name: kept[name][row] for name in kept}) for row, text in enumerate(texts))
        return
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        source = [source]
    given = _lines(path, field) if path else ((f"text {number}", each) for number, each in enumerate(source, 1))
    for place, entry in given:
        record = entry if isinstance(entry, Mapping) else {field: entry}
        named = {folded(str(key)): value for key, value in record.items()}
        absent = [name for name in reading.keep if folded(name) not in named]
        if absent or not isinstance(named.get(folded(field)), str):
            raise InputError(f"{place} has no text under {shown(next(iter(absent), field))}. Add it.")
        yield named[folded(field)], {name: named[folded(name)] for name in reading.keep}


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(FILES) and (" " not in text or os.path.exists(text))


def _lines(path: Path, field: str) -> Iterator[tuple[str, Any]]:
    """Each line that is not empty is a text, or in JSON lines an object."""
    lines = (line for block in text_blocks(path, "data", BLOCK_BYTES) for line in block.removesuffix("\n").split("\n"))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place, entry = f"line {number} of {path}", json_record(line) if path.suffix.lower() in JSON_LINES else line
        if entry is None:
            raise InputError(f'{place} is no JSON object. Write one a line, as in {{"{field}": "Some words."}}.')
        yield place, entry
