"""Tells a file's form from its first record. What could be read in two ways is refused."""

from dataclasses import dataclass

from quorumsgd.data.cells import folded
from quorumsgd.data.texts.forms import Chats, Form, LabelledTexts, Prompts, RunningText, TaggedWords
from quorumsgd.data.texts.records import Record
from quorumsgd.errors import shown, suggest

FIELDS = ("text", "messages", "conversations", "prompt", "tokens")  # in the order in which they are looked for
LISTS = ("messages", "conversations", "tokens")
OTHER_LABELS = ("labels", "class", "target", "category", "sentiment", "intent")
TAGS = ("labels", "ner_tags", "tags")
OTHER_COMPLETIONS = ("response", "output", "answer", "chosen", "summary")
ALPACA = "data.field to [instruction, input], and data.completion to the key of the reply, such as output"
TO_CONTINUE = "To learn to continue the text instead, set data.label to null."


def fields_in(record: Record, field: str | list[str]) -> tuple[str, ...]:
    if field == FIELDS[0]:
        return (record.first_of(FIELDS) or FIELDS[0],)
    return (field,) if isinstance(field, str) else tuple(field)


def headings_of(field: str | list[str]) -> list[str]:
    return list(FIELDS) if field == FIELDS[0] else [field] if isinstance(field, str) else field


@dataclass(frozen=True)
class Keys:
    field: str | list[str]
    label: str | None
    completion: str | None
    check_labels: bool
    special_tokens: bool

    def form_of(self, first: Record, are_several: bool, has_encoder: bool) -> Form:
        fields = fields_in(first, self.field)
        key, value, completion = fields[0], first.get(fields[0]), self._completion_in(first, fields)
        if len(fields) > 1 and not (completion and isinstance(value, str)):
            raise first.error("has no completion, and data.field may be a list only for prompts. Set data.completion.")
        if isinstance(value, list) and not all(isinstance(entry, str) for entry in value):
            return Chats(key, completion, has_encoder)
        if isinstance(value, list):
            return TaggedWords(key, self._tags_in(first))
        leaves_input_out = completion and fields == ("instruction",) and first.has("input")
        if first.has("instruction") and (value is None or leaves_input_out):
            raise first.error(f"has an instruction, and perhaps an input. Set {ALPACA}.")
        if first.text(key).lstrip().startswith("[") and folded(key) in LISTS:
            raise first.error(f"has its {key} as text, not as a list. Save the records as JSON lines or Parquet.")
        if completion:
            return Prompts(fields, completion, has_encoder)
        if self.label is not None and first.get(self.label) is not None:
            return LabelledTexts(key, self.label, composes=self.check_labels)
        self._check_nothing_goes_unread(first, key)
        return RunningText(key, self.special_tokens, are_several, self.label)

    def _completion_in(self, first: Record, fields: tuple[str, ...]) -> str | None:
        if self.completion is None or folded(self.completion) in map(folded, fields):
            return None
        if first.get(self.completion) is None:
            if self.completion != "completion":
                first.text(self.completion, "completion")
            return None
        if fields == ("text",) and first.get("prompt") is not None:  # the text is then both together
            return None
        if self.label and folded(self.label) != folded(self.completion) and first.get(self.label) is not None:
            raise first.error(
                f"has both a {self.label} and a {self.completion}. Set data.label or data.completion to null."
            )
        return self.completion

    def _tags_in(self, first: Record) -> str:
        key = first.first_of([self.label, *TAGS]) if self.label == "label" else self.label
        if key is None:
            raise first.error(f"has words and no tags. Set data.label to their key. {suggest('tags', first.values)}")
        return key

    def _check_nothing_goes_unread(self, first: Record, key: str) -> None:
        if self.label not in (None, "label"):
            raise first.error(f"has no {self.label}, which data.label names. {suggest(str(self.label), first.values)}")
        if not self.check_labels or self.label is None:
            return
        others = Record(first.place, {name: value for name, value in first.values.items() if name != folded(key)})
        if unread := others.first_of(OTHER_LABELS):
            raise first.error(f"has no label. To classify it, set data.label to {unread}.\n{TO_CONTINUE}")
        if key != "text" and (unread := others.first_of(OTHER_COMPLETIONS)):
            raise first.error(
                f"has no completion. To learn its {shown(unread)}, set data.completion to that.\n{TO_CONTINUE}"
            )
