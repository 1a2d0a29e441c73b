"""A tokenizer, and what it adds around a text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from blake3 import blake3

from quorumsgd.errors import InputError, cause, needs_extra

Span = tuple[int, int]  # of characters


def load_tokenizer(name: str, takes_words: bool = False) -> Any:
    with needs_extra("text", "data text"):
        from transformers import AutoTokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if takes_words and getattr(tokenizer, "add_prefix_space", None) is False:
            # Each word would otherwise get the tokens that it has in the middle of another.
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False, add_prefix_space=True)
        return tokenizer
    except Exception as error:
        raise InputError(
            f"data.tokenizer: cannot load {name}: {cause(error).splitlines()[0]}\nName one on the hub, or a folder."
        ) from error


@dataclass
class Coder:
    tokenizer: Any
    length: int  # of a sample, at most
    model_padding: int | None = None

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens that it puts before a text, and after it."""
        coded = self.tokenizer("a 1", return_special_tokens_mask=True)
        tokens, are_added = coded["input_ids"], coded["special_tokens_mask"]
        before, after = (len(list(takewhile(bool, each))) for each in (are_added, are_added[::-1]))
        return tokens[:before], tokens[max(before, len(tokens) - after) :]

    @property
    def end(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    @property
    def padding(self) -> int:
        """A decoder classifies a text at its last token that is not the model's padding."""
        known = (self.model_padding, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in known if token is not None)

    def whole(self, texts: Sequence[str], are_targets: bool = False) -> list[list[int]]:
        """With the tokenizer's own tokens around each, and cut to the length."""
        given = {"text_target" if are_targets else "text": list(texts)}
        coded = self.tokenizer(**given, truncation=True, max_length=self.length)["input_ids"]
        return [tokens or [self.padding] for tokens in coded]

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        coded: list[list[int]] = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return coded

    def started(self, tokens: list[int]) -> list[int]:
        """A text may spell its start token out."""
        before = self.around[0]
        return tokens if tokens[: len(before)] == before else before + tokens

    def placed(self, texts: Sequence[str]) -> Iterator[tuple[list[int], list[Span]]]:
        """Yield each text's bare tokens, and where they lie in it."""
        self._check_knows_places()
        coded = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return zip(coded["input_ids"], coded["offset_mapping"], strict=True)

    def of_words(self, sentences: Sequence[list[str]]) -> Iterator[tuple[list[int], Mapping[int, int]]]:
        """Yield each sentence's tokens, and for each word that has any, the place of its first."""
        self._check_knows_places()
        coded = self.tokenizer(list(sentences), is_split_into_words=True, truncation=True, max_length=self.length)
        for row, tokens in enumerate(coded["input_ids"]):
            backward = reversed(list(enumerate(coded.word_ids(row))))
            yield tokens or [self.padding], {word: place for place, word in backward if word is not None}

    def digest(self) -> str:
        """It changes with all that the tokens depend on."""
        import transformers

        tokenizer = self.tokenizer
        self.bare([""])  # a tokenizer stores how its last call has cut the texts
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        facts = rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.init_kwargs.get("tgt_lang")
        settings = self.around, self.length, self.padding, tokenizer.truncation_side, transformers.__version__
        return blake3(repr((facts, settings)).encode()).hexdigest()

    def _check_knows_places(self) -> None:
        if not self.tokenizer.is_fast:
            raise InputError(
                f"data.tokenizer: {self.tokenizer.name_or_path} cannot tell where its tokens lie in a text, which "
                "replies and tags need. Name one that has a tokenizer.json."
            )
