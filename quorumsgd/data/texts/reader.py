"""A text's options, and how they turn one file into samples."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.data.cells import folded
from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.samples import IGNORED, Divisible, Indices
from quorumsgd.data.texts.coder import Coder, load_tokenizer
from quorumsgd.data.texts.corpus import Corpus, corpus_of
from quorumsgd.data.texts.forms import (
    CHARACTERS_AT_ONCE,
    CHATS,
    HEAD_OF_KIND,
    LABELLED,
    PROMPTS,
    RUNNING,
    WORDS,
    Example,
    Form,
    LabelledTexts,
    RunningText,
)
from quorumsgd.data.texts.keys import Keys, headings_of
from quorumsgd.data.texts.labels import Label, class_names, composed, in_order_of_head, name_of, spellings_of
from quorumsgd.data.texts.records import Record, has_records, records_of
from quorumsgd.data.texts.samples import Blocks, Documents, TokenTargets
from quorumsgd.errors import InputError, shown
from quorumsgd.system.text_files import Encoding, text_blocks

log = logging.getLogger("quorumsgd")

SHORT_LENGTH, LONG_LENGTH = 128, 1024  # by default; the long one is for samples whose end has answers too
MOST_UNKNOWN, TOKENS_LOOKED_AT = 0.02, 1 << 20
RECORDS_AT_ONCE, FEWEST_TELLING_LABELS = 256, 5


@dataclass
class TextReader:
    tokenizer: str
    length: int | None
    keys: Keys
    encoding: Encoding
    is_table: bool | None
    model: Pretrained | None
    _coders: dict[str, Coder] = field(default_factory=dict)  # by kind

    @property
    def has_encoder(self) -> bool:
        return self.model is not None and self.model.is_encoder_decoder

    def coder(self, kind: str) -> Coder:
        if kind not in self._coders:
            tokenizer, model = load_tokenizer(self.tokenizer, takes_words=kind == WORDS), self.model or Pretrained()
            usual = SHORT_LENGTH if kind in (RUNNING, LABELLED) else LONG_LENGTH
            length = self.length or min(usual, model.positions or usual, int(tokenizer.model_max_length))
            self._coders[kind] = Coder(tokenizer, length, model.pad_token_id)
        return self._coders[kind]

    def read(self, path: Path, kind: str | None = None) -> Corpus:
        """`kind` is that of the training data, if this file is to test it."""
        if has_records(path, self.is_table):
            form, records = self._opened(path, kind)
            examples = _examples(form, records, self.coder(form.kind))
        else:
            form = RunningText("", self.keys.special_tokens, are_several=False)
            examples = form.document(text_blocks(path, "data", CHARACTERS_AT_ONCE, self.encoding), self.coder(RUNNING))
        if kind not in (None, form.kind):
            raise InputError(f"data: {path} has {form.kind}, and the training data has {kind}. Give both one form.")
        if form.kind == RUNNING and self.has_encoder:
            raise InputError(
                f"data: {path} is a text to continue, and the model has an encoder and a decoder.\n"
                "Give it records with a prompt and a completion, or set data.field and data.completion to their keys."
            )
        if form.kind == RUNNING and self.model is not None and self.model.head:
            raise InputError(
                f"data: {path} is read as a text to continue, and the model is a classifier.\n"
                "Set data.label to the labels' key. Name a table .csv, and a list of tagged words .conll."
            )
        coder = self.coder(form.kind)
        corpus = corpus_of(path, form.kind, examples, lambda: f"{form} {self.encoding} {coder.digest()}")
        _check_lengths(corpus, coder.length)
        _check_unknown_tokens(corpus, coder)
        return corpus

    def check_are_classes(self, corpus: Corpus) -> None:
        """Answers in free text would each be a class, and so would a label's other spellings."""
        if corpus.kind != LABELLED or not self.keys.check_labels:
            return
        names = [name for name in class_names(corpus.labels) if isinstance(name, str)]
        otherwise = "If they are classes, set data.check_labels to false."
        if len(names) >= FEWEST_TELLING_LABELS and 2 * len(names) > corpus.size:
            raise InputError(
                f"data: {corpus.path} has {len(names):,} different labels in {corpus.size:,} records. To learn to "
                f"write them, set data.completion to {self.keys.label}.\n{otherwise}"
            )
        firsts: dict[str, str] = {}
        for name in names:
            if (first := firsts.setdefault(folded(name), name)) != name:
                raise InputError(
                    f"data: {corpus.path} has the labels {shown(first)} and {shown(name)}. "
                    f"Spell them alike.\n{otherwise}"
                )
        (empty,) = self.coder(LABELLED).whole([""])
        tokens = corpus.tokens.values
        if len(tokens) == corpus.size * len(empty) and (tokens.reshape(corpus.size, -1) == empty).all():
            raise InputError(f"data: all texts of {corpus.path} are empty. Set data.field to the key that has them.")

    def count(self, corpus: Corpus, least: int = 1) -> int:
        """Return how many samples it has."""
        if corpus.kind != RUNNING:
            return corpus.size
        tokens, length = len(corpus.tokens.values), self.coder(RUNNING).length
        if tokens < least * length:
            raise InputError(
                f"data: {corpus.path} has {tokens} tokens, and needs {least * length}. Add text, or lower data.length."
            )
        return tokens // length

    def samples(self, corpus: Corpus, names: list[Label]) -> Divisible:
        coder = self.coder(corpus.kind)
        if corpus.kind == RUNNING:  # what is left over is dropped
            return Blocks(corpus.tokens.values[: self.count(corpus) * coder.length].reshape(-1, coder.length))
        if corpus.kind == LABELLED:
            return Documents(corpus.tokens, class_numbers(corpus, names)[corpus.answers.values], coder.padding)
        if corpus.kind == WORDS:
            return TokenTargets(corpus.tokens, corpus.answers, coder.padding, class_numbers(corpus, names))
        return TokenTargets(corpus.tokens, corpus.answers, None if self.model is None else coder.padding)

    def notes(self, kind: str, names: list[Label], spellings: dict[str, str]) -> dict[str, Any]:
        """`names` are the classes that the data has. Those in the notes are the model's outputs."""
        coder = self.coder(kind)
        notes: dict[str, Any] = {"vocabulary": len(coder.tokenizer), "length": coder.length}
        if kind in HEAD_OF_KIND:
            head = () if self.model is None else self.model.classes_of(HEAD_OF_KIND[kind])
            classes = in_order_of_head(names, head)
            unseen = {composed(name): 1 for name in head if name_of(composed(name)) in {*classes} - {*names}}
            spellings = spellings_of(dict(unseen.items())) | spellings
            notes |= ({"spellings": spellings} if spellings else {}) | {"classes": classes}
        if kind != RUNNING:
            notes["pad_token_id"] = coder.padding
        return notes | ({"kind": kind} if kind in (WORDS, PROMPTS, CHATS) else {})

    def is_causal(self, kind: str) -> bool:
        return kind not in HEAD_OF_KIND and not self.has_encoder

    def _opened(self, path: Path, kind: str | None) -> tuple[Form, Iterator[Record]]:
        keys = self.keys
        headings = [*headings_of(keys.field), *filter(None, (keys.label, keys.completion))]
        records = records_of(path, self.encoding, headings)
        firsts = list(islice(records, 2))
        if not firsts:
            raise InputError(f"data: {path} is empty, or has only a header. Give it records, and a table a header.")
        form = keys.form_of(firsts[0], len(firsts) > 1, self.has_encoder)
        if kind == RUNNING and isinstance(form, LabelledTexts):
            form = RunningText(form.field, keys.special_tokens, len(firsts) > 1)
        return form, chain(firsts, records)


def class_numbers(corpus: Corpus, names: list[Label]) -> Indices:
    """Return the class of each of its labels."""
    numbers = {name: number for number, name in enumerate(names)}
    for label in corpus.labels:
        if name_of(label) not in numbers:
            raise InputError(
                f"data: {corpus.path} has the label {shown(label)}, and the classes are {shown(names)}. Mend it."
            )
    return np.array([numbers[name_of(label)] for label in corpus.labels], np.int64)


def _examples(form: Form, records: Iterator[Record], coder: Coder) -> Iterator[Example]:
    while some := list(islice(records, RECORDS_AT_ONCE)):
        yield from form.examples(some, coder)


def _check_lengths(corpus: Corpus, length: int) -> None:
    if corpus.kind != RUNNING and not corpus.size:
        why = f"in its first {length} tokens. Raise data.length" if corpus.cut else "at all. Add some"
        raise InputError(f"data: no record of {corpus.path} has anything to learn {why}.")
    if corpus.cut:
        left_out = f", and {corpus.dropped:,} of them are left out, since no answer remains" * bool(corpus.dropped)
        log.warning(
            f"{corpus.cut:,} of the {corpus.size + corpus.dropped:,} records of {corpus.path} are cut to {length} "
            f"tokens{left_out}. To keep more, raise data.length."
        )


def _check_unknown_tokens(corpus: Corpus, coder: Coder) -> None:
    """A model that learns to write only the unknown token gets a perfect score."""
    unknown = coder.tokenizer.unk_token_id
    if unknown in (None, coder.tokenizer.eos_token_id, coder.tokenizer.bos_token_id):
        return
    for runs in (corpus.tokens,) if corpus.kind in HEAD_OF_KIND else (corpus.tokens, corpus.answers):
        tokens = runs.values[:TOKENS_LOOKED_AT]
        share = int((tokens == unknown).sum()) / max(1, int((tokens != IGNORED).sum()))
        if share > MOST_UNKNOWN:
            log.warning(
                f"{share:.0%} of the tokens of {corpus.path} are {coder.tokenizer.unk_token}: the tokenizer lacks "
                "their characters, so the model can neither read nor write them. Use a model for that language."
            )
            return
