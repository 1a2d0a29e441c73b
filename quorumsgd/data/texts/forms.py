"""The forms that records have, and how each becomes tokens to read and answers to learn."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from quorumsgd.data.pretrained import Head
from quorumsgd.data.samples import IGNORED
from quorumsgd.data.texts.chat import REPLIER, Message, chat_of, messages_of, rendered, replies_in
from quorumsgd.data.texts.coder import Coder, Span
from quorumsgd.data.texts.labels import Label, composed
from quorumsgd.data.texts.records import Record
from quorumsgd.errors import shown
from quorumsgd.system.memory import return_freed_memory

RUNNING, LABELLED, WORDS, PROMPTS, CHATS = "a text to continue", "labelled texts", "tagged words", "prompts", "chats"
KINDS = (RUNNING, LABELLED, WORDS, PROMPTS, CHATS)
HEAD_OF_KIND: dict[str, Head] = {LABELLED: "classification", WORDS: "token_classification"}
CHARACTERS_AT_ONCE = 1 << 20  # a tokenizer takes a hundred times the memory of its text


class Example(NamedTuple):
    tokens: Sequence[int]
    answers: Sequence[Label | None] | Sequence[int] = ()  # labels, with None for none; or else tokens
    is_cut: bool = False


class Form(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]: ...


@dataclass(frozen=True)
class RunningText(Form):
    """Its examples are joined into one run of tokens."""

    kind = RUNNING
    field: str
    special_tokens: bool
    are_several: bool  # documents, each of which then gets the end token
    label: str | None = None  # that the first record lacks, so that no other may have it

    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]:
        for record in records:
            if record.get(self.label) is not None:
                raise record.error(f"has the first {self.label}. Label every record, or none.")
            yield from self.document(iter([record.text(self.field)]), coder)

    def document(self, blocks: Iterator[str], coder: Coder) -> Iterator[Example]:
        for number, piece in enumerate(_pieces(blocks)):
            if number:  # or the tokenizer's leavings would grow to 30 times the text
                return_freed_memory()
            (tokens,) = coder.bare([piece])
            yield Example(coder.started(tokens) if self.special_tokens and not number else tokens)
        after = coder.around[1] if self.special_tokens else []
        yield Example(after + coder.end if self.are_several and after[-1:] != coder.end else after)


@dataclass(frozen=True)
class LabelledTexts(Form):
    kind = LABELLED
    field: str
    label: str
    composes: bool  # whether accents that look alike are one

    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]:
        coded = coder.whole([record.text(self.field) for record in records])
        for record, tokens in zip(records, coded, strict=True):
            given = record.get(self.label)
            if given is None or given == "":
                raise record.error(f"has no {self.label}. Label every record, or none.")
            yield Example(tokens, [_label(record, given, self.composes)], len(tokens) == coder.length)


@dataclass(frozen=True)
class TaggedWords(Form):
    """A word's first token gets its tag."""

    kind = WORDS
    field: str
    label: str

    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]:
        sentences = [words_of(record, self.field) for record in records]
        for record, words, (tokens, firsts) in zip(records, sentences, coder.of_words(sentences), strict=True):
            tags = record.get(self.label)
            if not isinstance(tags, list) or len(tags) != len(words):
                count = len(tags) if isinstance(tags, list) else "no"
                raise record.error(f"has {len(words)} words and {count} tags under {shown(self.label)}. Tag each word.")
            answers: list[Label | None] = [None] * len(tokens)
            for word, place in firsts.items():
                answers[place] = None if tags[word] == IGNORED else _label(record, tags[word], composes=True)
            yield Example(tokens, answers, len(tokens) == coder.length and len(words) - 1 not in firsts)


@dataclass(frozen=True)
class Prompts(Form):
    """A decoder reads the prompt and the completion as one text. An encoder reads the prompt alone."""

    kind = PROMPTS
    fields: tuple[str, ...]
    completion: str
    has_encoder: bool

    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]:
        prompts = [prompt_of(record, self.fields) for record in records]
        completions = [record.text(self.completion, "completion") for record in records]
        if self.has_encoder:
            yield from _pairs(prompts, completions, coder)
            return
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        for prompt, text, (bare, places) in zip(prompts, texts, coder.placed(texts), strict=True):
            tokens = coder.started(bare)
            are_replies = [False] * (len(tokens) - len(bare)) + _within([(len(prompt), len(text))], places)
            end = [] if tokens[-1:] == coder.end else coder.end
            yield _continued(tokens + end, are_replies + [True] * len(end), coder)


@dataclass(frozen=True)
class Chats(Form):
    kind = CHATS
    field: str
    completion: str | None  # further messages, which are then the only replies to learn
    has_encoder: bool

    def examples(self, records: Sequence[Record], coder: Coder) -> Iterator[Example]:
        chats = [(record, *self._messages(record)) for record in records]
        if self.has_encoder:
            prompts = [rendered(coder.tokenizer, record, messages[:-1], True) for record, messages, _ in chats]
            yield from _pairs(prompts, [messages[-1]["content"] for _, messages, _ in chats], coder)
            return
        texts, replies = zip(*(replies_in(coder.tokenizer, *chat) for chat in chats), strict=True)
        for spans, (tokens, places) in zip(replies, coder.placed(texts), strict=True):
            yield _continued(tokens, _within(spans, places), coder)

    def _messages(self, record: Record) -> tuple[list[Message], int]:
        """Return also the first that may be a reply to learn."""
        messages = chat_of(record, self.field)
        if self.completion is None:
            return messages, 1
        if isinstance(record.get(self.completion), list):
            return messages + messages_of(record, self.completion), len(messages)
        return [*messages, {"role": REPLIER, "content": record.text(self.completion, "completion")}], len(messages)


def words_of(record: Record, key: str) -> list[str]:
    words = record.get(key)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise record.error(f"has no list of words under {shown(key)}, which data.field names. Add it.")
    return [record.checked(word) for word in words]


def prompt_of(record: Record, keys: Sequence[str]) -> str:
    """Only the first of its parts must be there."""
    parts = [record.text(keys[0]), *(record.text(key) for key in keys[1:] if record.get(key))]
    return "\n\n".join(parts)


def _label(record: Record, given: Any, composes: bool) -> Label:
    if composes and isinstance(given, str):  # a table spells its numbers out
        given = (
            int(float(given)) if re.fullmatch(r" *-?[0-9]{1,15}(\.0*)? *", given) else composed(record.checked(given))
        )
    if isinstance(given, bool) or isinstance(given, float) and given.is_integer():
        return int(given)
    if not isinstance(given, str | int):
        raise record.error(f"has the label {shown(given)}. Make it a class's name or number.")
    return given


def _pairs(prompts: Sequence[str], replies: Sequence[str], coder: Coder) -> Iterator[Example]:
    for tokens, answers in zip(coder.whole(prompts), coder.whole(replies, are_targets=True), strict=True):
        yield Example(tokens, answers, coder.length in (len(tokens), len(answers)))


def _within(spans: Sequence[Span], places: Sequence[Span]) -> list[bool]:
    """Return which tokens reach into any of the spans."""
    are_within = [False] * len(places)
    for start, end in spans:
        first = bisect_right(places, start, key=lambda place: max(place[1], place[0] + 1))
        last = bisect_left(places, end, key=lambda place: place[0])
        are_within[first:last] = [True] * (last - first)
    return are_within


def _continued(tokens: list[int], are_replies: list[bool], coder: Coder) -> Example:
    """Each token's answer is the next, if that is part of a reply."""
    following = zip(tokens[1 : coder.length], are_replies[1:], strict=False)
    answers = [token if is_reply else IGNORED for token, is_reply in following]
    return Example(tokens[: coder.length], [*answers, IGNORED], len(tokens) > coder.length)


def _pieces(blocks: Iterator[str]) -> Iterator[str]:
    """Cut before a space, where a token starts anyway."""
    text, start = "", 0
    while True:
        while len(text) - start < 2 * CHARACTERS_AT_ONCE and (block := next(blocks, None)) is not None:
            text, start = text[start:] + block, 0
        if start >= len(text):
            return
        end = text.find(" ", start + CHARACTERS_AT_ONCE, start + 2 * CHARACTERS_AT_ONCE)
        end = start + 2 * CHARACTERS_AT_ONCE if end < 0 else end
        yield text[start:end]
        start = end
