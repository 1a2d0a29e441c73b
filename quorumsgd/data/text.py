import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from quorumsgd.data.own_files import Fraction, hold_out, is_private, path_of
from quorumsgd.data.samples import IGNORED, ArraySamples, Batch, Data, Indices, Labelled, Samples, ServersTest
from quorumsgd.errors import InputError, cause, needs_extra, shown, suggest
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import HubName
from quorumsgd.system.text_files import read_text

TABLES, OTHER_LABEL_KEYS = (".csv", ".tsv"), ("labels", "class", "target")
JSON_LINES = (".jsonl", ".ndjson", ".json")
CHARACTERS_AT_ONCE, TEXTS_AT_ONCE = 1 << 20, 256  # a tokenizer takes a hundred times the memory of its text
TO_CONTINUE = "To learn to continue the text instead, set data.label to null."
Label = str | int


class Blocks(ArraySamples):
    """Runs of tokens. Each position's target is the next token, and the last has none."""

    def __init__(self, blocks: NDArray[np.int32], rows: Indices | None) -> None:
        super().__init__(blocks, blocks[:, -1], rows)

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        tokens = self.stored(indices).long()
        return Batch(tokens, torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED))

    @property
    def labels(self) -> None:
        return None


class Documents(Labelled):
    """A batch is padded to its longest document."""

    def __init__(self, documents: list[NDArray[np.int32]], targets: NDArray[Any], padding: int) -> None:
        super().__init__(targets)
        self._tokens, self._padding = np.concatenate(documents), padding
        self._starts = np.cumsum([0, *map(len, documents)])

    def stored(self, indices: Indices) -> torch.Tensor:
        rows = [torch.from_numpy(self._tokens[self._starts[at] : self._starts[at + 1]]).long() for at in indices]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._padding)

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        tokens, targets = super().batch(indices)
        lengths = torch.from_numpy(self._starts[indices + 1] - self._starts[indices])
        mask = (torch.arange(tokens.shape[1]) < lengths[:, None]).long()
        return Batch({"input_ids": tokens, "attention_mask": mask}, targets)

    def content(self) -> Iterator[NDArray[Any]]:
        yield from (self.targets, self._starts, self._tokens)


@DATASETS.register("text")
def text(
    path: Path,
    tokenizer: HubName,
    length: Annotated[int, Field(ge=2, le=1 << 20)] = 128,
    field: str = "text",
    label: str | None = "label",
    test: Path | None = None,
    test_fraction: Fraction = 0.1,
    private: bool = False,
    check_labels: bool = True,
    servers_test: ServersTest | None = None,
) -> Data:
    """Your [text](language-models.md), as `.txt` or JSON lines: to be continued, or classified if it has a `label`."""
    private, coder = is_private(path, private, test, servers_test), load_tokenizer(tokenizer)
    at_hand = test if private and test else path
    source = path_of(path, servers_test.rank) if servers_test else at_hand
    first = _read(source, field, label, check_labels)
    padding = next((token for token in (coder.pad_token_id, coder.eos_token_id) if token is not None), 0)
    notes: dict[str, Any] = {"tokenizer": tokenizer, "vocabulary": len(coder), "length": length}
    names = servers_test.notes.get("classes") if servers_test else _class_names(first[1])
    notes |= {"classes": names, "pad_token_id": padding} if names else {}

    def parts(file: Path, is_split: bool = False) -> list[Samples]:
        texts, labels = first if file == source else _read(file, field, label, check_labels)
        if not names:
            blocks = _blocks(coder, texts, length, file, 2 if is_split else 1)
            return [
                Blocks(blocks, rows) for rows in (hold_out(len(blocks), test_fraction, file) if is_split else [None])
            ]
        documents, targets = tokenized(coder, texts, length, padding), _targets(labels, names, file)
        splits = hold_out(len(texts), test_fraction, file) if is_split else [np.arange(len(texts))]
        return [Documents([documents[row] for row in rows], targets[rows], padding) for rows in splits]

    classes = len(names) if names else len(coder)
    if private:
        (own,) = parts(source)
        return Data(None, own, classes, lambda rank: parts(path_of(path, rank))[0], notes, is_causal=not names)
    training, testing = parts(path, is_split=True) if test is None else (*parts(path), *parts(test))
    return Data(training, testing, classes, notes=notes, is_causal=not names)


def load_tokenizer(name: str) -> Any:
    with needs_extra("text", "data text"):
        from transformers import AutoTokenizer
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"data.tokenizer: cannot load {name}: {cause(error).splitlines()[0]}\nName one on the hub, or a folder."
        ) from error


def _read(path: Path, field: str, label: str | None, check_labels: bool) -> tuple[list[str], list[Label]]:
    """With `check_labels`, a file that seems to have labels is not taken for a text to continue."""
    content = read_text(path, "data")
    if path.suffix.lower() not in JSON_LINES:
        if check_labels and label and path.suffix.lower() in TABLES:
            raise InputError(f"data: {path} is a table. To classify its rows, save them as JSON lines.\n{TO_CONTINUE}")
        return [content], []
    texts, labels = list[str](), list[Label]()
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        place, record = f"data: line {number} of {path}", json_record(line)
        if record is None:
            raise InputError(f'{place} is no JSON object. Write one a line, as in {{"{field}": "Some words."}}.')
        if not isinstance(words := record.get(field.lower()), str):
            raise InputError(
                f"{place} has no text under {shown(field)}, which data.field names. {suggest(field, record)}"
            )
        own = record.get(label.lower()) if label else None
        if (own is None and (labels or label not in (None, "label"))) or own is not None and len(labels) < len(texts):
            raise InputError(f"{place} has {'no' if own is None else 'the first'} {label}. Label every line, or none.")
        own = int(own) if isinstance(own, bool) or isinstance(own, float) and own.is_integer() else own
        if not isinstance(own, str | int | None):
            raise InputError(f"{place} has the label {shown(own)}. Make it a class's name or number.")
        unread = min(record.keys() & OTHER_LABEL_KEYS, default=None)
        if check_labels and label and own is None and unread and not texts:
            raise InputError(f"{place} has no {label}. To classify it, set data.label to {unread}.\n{TO_CONTINUE}")
        texts.append(words)
        labels += [] if own is None else [own]
    if not texts:
        raise InputError(f"data: {path} is empty. Export it again.")
    return texts, labels


def json_record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else None


def _name_of(label: Label) -> Label:
    name = label.strip().casefold() if isinstance(label, str) else label
    return int(name) if isinstance(name, str) and name.isdecimal() else name


def _class_names(labels: list[Label]) -> list[Label]:
    return sorted(set(map(_name_of, labels)), key=lambda name: (isinstance(name, str), name))


def _targets(labels: list[Label], names: list[Label], path: Path) -> NDArray[np.int64]:
    places = {name: place for place, name in enumerate(names)}
    if not labels or (unknown := next((label for label in labels if _name_of(label) not in places), None)) is not None:
        has = f"the label {shown(unknown)}" if labels else "no labels"
        raise InputError(f"data: {path} has {has}, and the classes are {shown(names)}. Mend it.")
    return np.array([places[_name_of(label)] for label in labels])


def tokenized(coder: Any, texts: list[str], length: int, padding: int) -> list[NDArray[np.int32]]:
    groups = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
    coded = (coder(group, truncation=True, max_length=length)["input_ids"] for group in groups)
    return [np.array(tokens or [padding], np.int32) for group in coded for tokens in group]


def _blocks(coder: Any, texts: list[str], length: int, path: Path, least: int) -> NDArray[np.int32]:
    """Join the documents with the end token, and cut them into blocks. What is left over is dropped."""
    between = [] if coder.eos_token_id is None or len(texts) == 1 else [coder.eos_token_id]
    runs = []
    for document in texts:
        runs += [
            np.array(coder.encode(piece, add_special_tokens=False, verbose=False), np.int32)
            for piece in _pieces(document)
        ]
        runs.append(np.array(between, np.int32))
    tokens = np.concatenate(runs)
    if len(tokens) < least * length:
        raise InputError(
            f"data: {path} has {len(tokens)} tokens, and needs {least * length}. Add text, or lower data.length."
        )
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def _pieces(document: str) -> Iterator[str]:
    """Cut before a space, where a token starts anyway."""
    start = 0
    while start < len(document):
        end = document.find(" ", start + CHARACTERS_AT_ONCE, start + 2 * CHARACTERS_AT_ONCE)
        end = start + 2 * CHARACTERS_AT_ONCE if end < 0 else end
        yield document[start:end]
        start = end
