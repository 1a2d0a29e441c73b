"""New texts, tokenized as the training's were."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quorumsgd.data.sheet import PARQUET
from quorumsgd.data.table_json import JSON
from quorumsgd.data.texts.chat import REPLIER, chat_of, rendered
from quorumsgd.data.texts.coder import Coder
from quorumsgd.data.texts.corpus import Runs
from quorumsgd.data.texts.forms import CHATS, prompt_of, words_of
from quorumsgd.data.texts.keys import fields_in, headings_of
from quorumsgd.data.texts.records import TABLES, WORD_LISTS, Record, has_records, records_of
from quorumsgd.data.texts.samples import with_mask
from quorumsgd.errors import shown
from quorumsgd.inference.parts import Part, Reading, as_path
from quorumsgd.record.model_card import ModelCard
from quorumsgd.system.text_files import Encoding, text_lines

FILES = (*TABLES, *PARQUET, *JSON, *WORD_LISTS, ".txt")
Field = str | list[str]


def text_parts(card: ModelCard, tokenizer: Any, source: Any, reading: Reading) -> Iterator[Part]:
    notes, field = card.preprocessing, card.reading.get("field", "text")
    coder = Coder(tokenizer, notes["length"], notes.get("pad_token_id"))
    records = _records(source, field, reading.keep, reading.encoding_after(card.reading))
    while some := list(islice(records, 1 if card.output == "next token" else card.batch)):
        beside = {name: [_kept(record, name) for record in some] for name in reading.keep}
        keys = [fields_in(record, field) for record in some]
        if card.output == "tags":
            sentences = [_words(record, own[0]) for record, own in zip(some, keys, strict=True)]
            tokens, firsts = zip(*coder.of_words(sentences), strict=True)
            places = [_word_places(*each, coder) for each in zip(some, sentences, firsts, strict=True)]
            yield Part(_padded(tokens, coder), len(some), beside, word_places=places)
        elif card.output == "reply":
            prompts = [_prompt(card, coder, record, own) for record, own in zip(some, keys, strict=True)]
            yield Part(_padded(prompts, coder, on_the_left=card.is_causal), len(some), beside)
        elif card.output == "next token":
            yield Part(_last_tokens(card, coder, some[0], keys[0][0]), 1, beside)
        else:
            texts = [record.text(own[0]) for record, own in zip(some, keys, strict=True)]
            yield Part(_padded(coder.whole(texts), coder), len(some), beside)


def _padded(tokens: Sequence[list[int]], coder: Coder, on_the_left: bool = False) -> dict[str, Tensor]:
    runs = Runs.of([each[::-1] for each in tokens] if on_the_left else tokens)
    inputs = with_mask(runs, np.arange(len(tokens)), coder.padding)
    return {name: each.flip(1) for name, each in inputs.items()} if on_the_left else inputs


def _last_tokens(card: ModelCard, coder: Coder, record: Record, key: str) -> Tensor:
    (tokens,) = coder.bare([record.text(key)])
    if not tokens:
        raise record.error("has no tokens to continue. Remove it.")
    tokens = coder.started(tokens) if card.reading.get("special_tokens") else tokens
    return torch.tensor([tokens[-coder.length :]])


def _words(record: Record, key: str) -> list[str]:
    return record.text(key).split() if isinstance(record.get(key), str) else words_of(record, key)


def _word_places(record: Record, words: list[str], firsts: Mapping[int, int], coder: Coder) -> list[int]:
    for number, word in enumerate(words):
        if number not in firsts:
            raise record.error(
                f"has the word {shown(word)}, which has no token among the first {coder.length}. "
                "Split the text, or remove the word."
            )
    return [firsts[number] for number in range(len(words))]


def _prompt(card: ModelCard, coder: Coder, record: Record, keys: Sequence[str]) -> list[int]:
    """A chat model takes a plain text as the user's message. A conversation may end in the reply that is asked for."""
    is_chat = card.preprocessing["kind"] == CHATS
    if is_chat and isinstance(record.get(keys[0]), list):
        messages = chat_of(record, keys[0])
        messages = messages[:-1] if messages[-1]["role"] == REPLIER else messages
        text = rendered(coder.tokenizer, record, messages, asks_for_reply=True)
    elif is_chat:
        text = rendered(coder.tokenizer, record, [{"role": "user", "content": prompt_of(record, keys)}], True)
    else:
        text = prompt_of(record, keys)
    if not card.is_causal:
        return coder.whole([text])[0]
    (tokens,) = coder.bare([text])
    tokens = tokens if is_chat else coder.started(tokens)
    if not 0 < len(tokens) < coder.length:
        raise record.error(f"has {len(tokens)} tokens, and the model replies to 1 to {coder.length - 1}. Mend it.")
    return tokens


def _kept(record: Record, name: str) -> Any:
    if not record.has(name):
        raise record.error(f"has no {shown(name)}. Add it, or leave it out of --keep.")
    return record.get(name)


def _records(source: Any, field: Field, keep: Sequence[str], encoding: Encoding) -> Iterator[Record]:
    """A string is a text, unless it is the name of a file."""
    headings = headings_of(field)
    if isinstance(source, str) and not _names_a_file(source):
        source = [source]
    path = as_path(source)
    if path is not None:
        return _of_file(path, [*headings, *keep], encoding)
    if hasattr(source, "columns"):
        source = source.to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        source = [source]
    entries = (entry if isinstance(entry, Mapping) else {headings[0]: entry} for entry in source)
    return (Record.of(f"text {number}", entry) for number, entry in enumerate(entries, 1))


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(FILES) and (" " not in text or os.path.exists(text))


def _of_file(path: Path, headings: list[str], encoding: Encoding) -> Iterator[Record]:
    """In plain text, each line that is not empty is a text."""
    if has_records(path, None):
        return records_of(path, encoding, headings)
    lines = enumerate(text_lines(path, "data", encoding), 1)
    return (Record.of(f"line {number} of {path}", {headings[0]: line}) for number, line in lines if line.strip())
