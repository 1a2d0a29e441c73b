from pathlib import Path
from typing import Annotated

from pydantic import Field

from quorumsgd.data.own_files import Fraction, hold_out, is_private
from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.samples import Data
from quorumsgd.data.survey.sites import Sites
from quorumsgd.data.texts.keys import Keys
from quorumsgd.data.texts.labels import class_names, spellings_of
from quorumsgd.data.texts.reader import TextReader
from quorumsgd.data.texts.sites import TextSites
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS
from quorumsgd.registry.options import HubName
from quorumsgd.system.text_files import Encoding


@DATASETS.register("text")
def text(
    path: Path,
    tokenizer: HubName | None = None,
    length: Annotated[int, Field(ge=2, le=1 << 20)] | None = None,
    field: str | Annotated[list[str], Field(min_length=1)] = "text",
    label: str | None = "label",
    completion: str | None = "completion",
    test: Path | None = None,
    test_fraction: Fraction = 0.1,
    private: bool = False,
    encoding: Encoding = None,
    is_table: bool | None = None,
    special_tokens: bool = True,
    check_labels: bool = True,
    pretrained_facts: Pretrained | None = None,
) -> Data | Sites:
    """Your [text](language-models.md): texts to continue or classify, chats, prompts with replies, or tagged words."""
    tokenizer = tokenizer or (pretrained_facts or Pretrained()).source
    if not tokenizer:
        raise InputError("data.tokenizer is missing, and the model names none. Set it to one on the hub, or a folder.")
    keys = Keys(field, label, completion, check_labels, special_tokens)
    reader = TextReader(tokenizer, length, keys, encoding, is_table, pretrained_facts)
    if is_private(path, private, test):
        return TextSites(path, test, test_fraction, False, reader)
    corpus = reader.read(path)
    reader.check_are_classes(corpus)
    count = reader.count(corpus, least=2 if test is None else 1)
    notes = {
        "tokenizer": tokenizer,
        **reader.notes(corpus.kind, class_names(corpus.labels), spellings_of(corpus.labels)),
    }
    names = notes.get("classes", [])
    training = reader.samples(corpus, names)
    if test is None:
        training, testing = (training.some(rows) for rows in hold_out(count, test_fraction, path))
    else:
        testing = reader.samples(reader.read(test, corpus.kind), names)
    return Data(
        training, testing, len(names) or notes["vocabulary"], notes=notes, is_causal=reader.is_causal(corpus.kind)
    )
