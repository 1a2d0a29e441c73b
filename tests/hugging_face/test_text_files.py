"""Files of texts as people have them, and long ones."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest

from quorumsgd.data.texts import corpus, forms
from quorumsgd.data.texts.coder import Coder
from tests.hugging_face.tiny import data_of, job_on, saved, tokenizer_of
from tests.plain_pytorch.jobs import assert_refused

RECORDS = [{"text": "warm, dry", "label": 1}, {"text": "cold,\nwet", "label": 0}, {"text": "мороз", "label": -1}]
FRAME = pandas.DataFrame(RECORDS)
WRITERS = {
    "array.json": lambda path: path.write_text("\n" + json.dumps(RECORDS, indent=2)),
    "one-line.JSON": lambda path: FRAME.to_json(path, orient="records"),
    "commas.csv": FRAME.to_csv,
    "floats.csv": lambda path: FRAME.astype({"label": float}).to_csv(path, index=False),
    "excel.csv": lambda path: FRAME.rename(columns=str.title).to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda path: path.write_text("Weather, by day\n\n" + FRAME.to_csv(index=False) + ",\n"),
    "tabs.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "typed.parquet": FRAME.to_parquet,
}


def texts_and_labels(job, coder):
    data = data_of(job)
    inputs, targets = data.trial_batch(len(data.test))
    return coder.batch_decode(inputs["input_ids"], skip_special_tokens=True), [data.class_name(at) for at in targets]


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_same_records(name):
    _, coder = saved("BertModel")
    WRITERS[name](Path(name))
    assert texts_and_labels(job_on(name), coder) == (list(FRAME.text), [1, 0, -1])


def test_a_quote_in_a_file_with_tabs_that_quotes_nothing_swallows_no_row():
    _, coder = saved("BertModel")
    Path("glue.tsv").write_text('text\tlabel\n"so\t1\nwhat\t0\nelse" then\t1\n')
    assert texts_and_labels(job_on("glue.tsv"), coder) == (["so", "what", "else then"], [1, 0, 1])


def test_labels_whose_accents_are_stored_in_two_ways_are_one_class():
    _, coder = saved("BertModel")
    labels = [unicodedata.normalize(form, word) for word in ("Thé", "Café") for form in ("NFC", "NFD")]
    data = data_of(job_on([{"text": "a cup", "label": label} for label in labels]))
    assert data.notes["classes"] == ["café", "thé"] and data.test.labels.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("options", [{}, {"encoding": "cp1251"}])
def test_cyrillic_text_from_windows_reaches_the_model_as_its_words(options, caplog):
    _, coder = saved("LlamaForCausalLM")
    Path("text.txt").write_text(text := "зима и мороз на дворе\n" * 4, "cp1251")
    data = data_of(job_on("text.txt", data={"length": 22, **options}))
    assert "".join(coder.batch_decode(data.trial_batch(4).inputs)) == text
    assert ("text.txt is not in UTF-8" in caplog.text) == (not options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.txt", "мороз\nзима\n".encode()[:-2] + b"\n" + b"a" * 300, "line 2 of .*cut.txt is no text in utf-8"),
        ("broken.json", b'[\n{"text": "a"},\n{"text": "b"\n]', "line 4 of .* no JSON object"),
        ("strings.json", b'["a", "b"]', "record 1 of .* no JSON object"),
        ("wide.csv", b"text,label\nfine,1\nwarm, dry,0\n", "line 3 of .* has 3 cells"),
        ("open.csv", b'text,label\nfine,1\n"warm,0\ndry,1\n', "line 3 of .* a quote out of place"),
        ("blank.csv", b"text,label\nfine,1\nwarm,\n", "line 3 of .* has no label"),
        ("stop.csv", b"text,label\nfine,good\nwarm,Good.\n", "the labels 'good' and 'good.'"),
        ("none.csv", b"text,label\n,good\n,bad\n", "all texts of .* are empty"),
        ("few.jsonl", b'{"tokens": ["a", "b"], "tags": ["O"]}', "2 words and 1 tags"),
    ],
)
def test_a_slip_is_named(name, content, message, tmp_path):
    saved("LlamaForCausalLM")
    Path(name).write_bytes(content)
    assert_refused(job_on(name), message, tmp_path / "out")


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that reach the tokenizer, where 100 bytes count as a long file."""
    monkeypatch.setattr(corpus, "LONG_BYTES", 100)
    bare, texts = Coder.bare, []
    monkeypatch.setattr(Coder, "bare", lambda coder, given: texts.extend(filter(None, given)) or bare(coder, given))
    return texts


def test_a_long_text_is_tokenized_once_and_mapped_from_disk(tokenized, tmp_path):
    _, coder = saved("LlamaForCausalLM")
    Path("long.txt").write_text(text := "one two " * 64)
    first, second = (data_of(job_on("long.txt")) for _ in range(2))
    assert tokenized == [text] and first.train.digest() == second.train.digest()
    assert "".join(coder.batch_decode(second.trial_batch(4).inputs)) == text
    (tokens,) = tmp_path.glob("cache/quorumsgd/tokens/*/tokens")
    assert str(tokens) in [each.path for each in psutil.Process().memory_maps()]
    assert tokens.parents[1].stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("change", ["text", "tokenizer", "option", "damage"])
def test_kept_tokens_never_outlive_what_they_came_from(change, tokenized, tmp_path):
    _, coder = saved("LlamaForCausalLM", tokenizer_of("[start] $A"))
    Path("long.txt").write_text(text := "one two " * 64)
    data_of(job_on("long.txt"))
    if change == "text":
        Path("long.txt").write_text(text := "two one " * 64)
    elif change == "tokenizer":
        _, coder = saved("LlamaForCausalLM")
    elif change == "damage":
        next(tmp_path.glob("cache/quorumsgd/tokens/*/tokens")).write_bytes(b"")
    special = change != "option"
    tokens = data_of(job_on("long.txt", data={"special_tokens": special})).trial_batch(4).inputs
    assert tokens.flatten().tolist() == coder(text, add_special_tokens=special).input_ids[:512]
    assert len(list(tmp_path.glob("cache/quorumsgd/tokens/*/tokens"))) == 1 + (change in ("tokenizer", "option"))


@pytest.mark.parametrize("seed", range(5))
def test_a_text_is_cut_at_the_same_places_however_it_is_read(seed, monkeypatch):
    monkeypatch.setattr(forms, "CHARACTERS_AT_ONCE", 5)
    rng = np.random.default_rng(seed)
    text = "".join(rng.choice(list("abcdefg "), 200))
    blocks = map("".join, np.split(np.array(list(text)), np.sort(rng.choice(200, 30, replace=False))))
    pieces = list(forms._pieces(blocks))
    assert pieces == list(forms._pieces(iter([text]))) and "".join(pieces) == text and max(map(len, pieces)) <= 10
