"""The names of a text's classes, and their order."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

Label = str | int


def name_of(label: Label) -> Label:
    """Return the form in which labels are compared."""
    name = label.strip().casefold() if isinstance(label, str) else label
    return int(name) if isinstance(name, str) and name.isdecimal() else name


def composed(label: str) -> str:
    return unicodedata.normalize("NFC", label)


def class_names(labels: Iterable[Label]) -> list[Label]:
    return sorted(set(map(name_of, labels)), key=lambda name: (isinstance(name, str), name))


def spellings_of(counts: Mapping[Label, int]) -> dict[str, str]:
    """Predictions name a class as most records do."""
    words: Counter[str] = Counter()
    for label, count in counts.items():
        if isinstance(label, str) and isinstance(name_of(label), str):
            words[label.strip()] += count
    commonest = {word.casefold(): word for word, _ in reversed(words.most_common())}
    return {name: word for name, word in sorted(commonest.items()) if name != word}


def in_order_of_head(names: Sequence[Label], head: Sequence[str]) -> list[Label]:
    """Give each class the output that a trained head has for it. The head keeps the classes that the data lacks."""
    own = [name_of(composed(name)) for name in head]
    if len(set(own)) < max(2, len(own)):
        return list(names)
    if set(names) <= set(own):
        return own
    if set(names) <= set(range(len(own))):
        return list(range(len(own)))
    if len(names) != len(own):
        return list(names)
    unknown = (name for name in names if name not in own)
    return [name if name in names else next(unknown) for name in own]


def suits_head(names: Sequence[Label], head: Sequence[str]) -> bool:
    """Whether these classes are a trained head's own, by name or by number."""
    return len(head) > 1 and list(names) in ([name_of(composed(name)) for name in head], list(range(len(head))))
