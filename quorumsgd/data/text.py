import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from quorumsgd.data.own_files import Fraction, hold_out, is_private
from quorumsgd.data.samples import IGNORED, ArraySamples, Batch, Data, Indices, Labelled, Samples
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.made_up import MADE_UP, made_up_targets
from quorumsgd.data.survey.site_files import SiteFiles, Trained
from quorumsgd.data.survey.sites import Sites, Summaries
from quorumsgd.data.survey.summary import Name, Summary, tallied
from quorumsgd.data.survey.tables import agreed_spellings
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

    def some(self, rows: Indices) -> Self:
        return type(self)(self._documents(rows), self.targets[rows], self._padding)

    def _documents(self, indices: Indices) -> list[NDArray[np.int32]]:
        return [self._tokens[self._starts[at] : self._starts[at + 1]] for at in indices]

    def stored(self, indices: Indices) -> torch.Tensor:
        rows = [torch.from_numpy(document).long() for document in self._documents(indices)]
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
) -> Data | Sites:
    """Your [text](language-models.md), as `.txt` or JSON lines: to be continued, or classified if it has a `label`."""
    reader = TextReader(tokenizer, length, field, label, check_labels)
    if is_private(path, private, test):
        return TextSites(path, test, test_fraction, False, reader)
    first = reader.read(path, least_blocks=2 if test is None else 1)
    names = _class_names(first.labels)
    training = reader.samples(first, names)
    if test is None:
        training, testing = map(training.some, hold_out(len(training), test_fraction, path))
    else:
        testing = reader.samples(reader.read(test), names)
    notes = reader.notes(names, _spellings(first.labels))
    return Data(training, testing, len(names or reader.coder), notes=notes, is_causal=not names)


class Corpus(NamedTuple):
    path: Path
    tokens: Any  # the blocks of a text to continue, or a list of labelled documents
    labels: list[Label]


@dataclass
class TextReader:
    tokenizer: str
    length: int
    field: str
    label: str | None
    check_labels: bool

    @cached_property
    def coder(self) -> Any:
        return load_tokenizer(self.tokenizer)

    @property
    def padding(self) -> int:
        return next((token for token in (self.coder.pad_token_id, self.coder.eos_token_id) if token is not None), 0)

    def read(self, path: Path, least_blocks: int = 1, is_continued: bool = False) -> Corpus:
        coder = self.coder
        texts, labels = _read(path, self.field, self.label, self.check_labels)
        if labels and not is_continued:
            return Corpus(path, tokenized(coder, texts, self.length, self.padding), labels)
        return Corpus(path, _blocks(coder, texts, self.length, path, least_blocks), [])

    def samples(self, corpus: Corpus, names: list[Label]) -> Labelled:
        if names:
            targets = _targets(corpus.labels, names, corpus.path)
            return Documents(corpus.tokens, targets, self.padding)
        if corpus.labels:
            corpus = self.read(corpus.path, is_continued=True)
        return Blocks(corpus.tokens, None)

    def notes(self, names: list[Label], spellings: dict[str, str]) -> dict[str, Any]:
        notes = {"tokenizer": self.tokenizer, "vocabulary": len(self.coder), "length": self.length}
        notes |= {"spellings": spellings} if spellings else {}
        return notes | ({"classes": names, "pad_token_id": self.padding} if names else {})


@dataclass
class TextSites(SiteFiles[Corpus]):
    reader: TextReader

    def _read(self, path: Path, is_test: bool) -> Corpus:
        return self.reader.read(path)

    def _summarise(self, content: Corpus, trained: Trained) -> Summary:
        rows, names = trained(len(content.tokens)), _class_names(content.labels)
        kind = "labelled texts" if names else "a text to continue"
        form = f"{kind} in a vocabulary of {len(self.reader.coder)} tokens"
        labels = tallied(names, _targets(content.labels, names, content.path)[rows]) if names else None
        return Summary(samples=len(rows), labels=labels, spellings=_spellings(content.labels), form=form)

    def _labels(self, content: Corpus) -> Collection[Name]:
        return _class_names(content.labels)

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        """Each host finds the tokenizer in a place of its own."""
        labels = [name for name in names or () if not isinstance(name, float)]
        notes = self.reader.notes(labels, agreed_spellings(summaries, names or []))
        del notes["tokenizer"]
        return {"classes": len(labels or self.reader.coder), "notes": notes}

    def _samples(self, content: Corpus, agreement: Agreement) -> Labelled:
        return self.reader.samples(content, agreement.notes.get("classes", []))

    def _made_up(self, agreement: Agreement) -> Samples:
        reader, shape = self.reader, (MADE_UP, self.reader.length)
        if "classes" not in agreement.notes:
            return Blocks(np.random.default_rng(0).integers(len(reader.coder), size=shape, dtype=np.int32), None)
        documents = tokenized(reader.coder, ["A made-up text."] * MADE_UP, reader.length, reader.padding)
        return Documents(documents, made_up_targets([MADE_UP], agreement, are_whole=True), reader.padding)

    def _finished(self, data: Data) -> Data:
        notes = {"tokenizer": self.reader.tokenizer, **data.notes}
        return replace(data, notes=notes, is_causal="classes" not in notes)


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


def _spellings(labels: list[Label]) -> dict[str, str]:
    """Predictions name a class as most lines do."""
    words = Counter(label.strip() for label in labels if isinstance(label, str) and isinstance(_name_of(label), str))
    commonest = {word.casefold(): word for word, _ in reversed(words.most_common())}
    return {name: word for name, word in sorted(commonest.items()) if name != word}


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
