"""Chats, and prompts with completions: what is learnt of them, and what the model then writes."""

from pathlib import Path

import numpy as np
import pandas
import pytest

import quorumsgd
from quorumsgd.cli import main
from quorumsgd.config.load import load_config
from tests.hugging_face.tiny import CHAT_TEMPLATE, data_of, job_on, saved, tokenizer_of
from tests.plain_pytorch.jobs import assert_refused

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi"), ("user", "Sum?"), ("assistant", "Two.")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
THINKS_IN_THE_LAST_TURN = (
    "{% for each in messages %}<{{ each.role }}>{% if loop.last and each.role == 'assistant' %}<think></think>"
    "{% endif %}{{ each.content }}[end]{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
ENDS_THE_WHOLE = (
    "{% for each in messages %}<{{ each.role }}>{{ each.content }}.{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% else %}[end]{% endif %}"
)
SUMS = [(f"{one}.{other}?", str(one + other) * (1 + one)) for one in range(2) for other in range(3)]


def seen_and_learnt(coder, record, **data):
    inputs, targets = data_of(job_on([record] * 2, data=data)).trial_batch(1)
    tokens, targets = inputs["input_ids"][0], targets[0]
    assert (tokens[1:] == targets[:-1])[targets[:-1] != -100].all()
    return coder.decode(tokens), coder.decode(targets[targets != -100])


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        (CHAT_TEMPLATE, "Hi[end]\nTwo.[end]\n"),
        (THINKS_IN_THE_LAST_TURN, "Hi[end]<think></think>Two.[end]"),
        (ENDS_THE_WHOLE, "Hi.Two..[end]"),
    ],
    ids=["plain", "thinking", "one end"],
)
def test_a_chat_is_read_through_its_template_and_only_its_replies_are_learnt(template, learnt):
    _, coder = saved("LlamaForCausalLM", tokenizer_of("[start] $A", chat_template=template))
    assert seen_and_learnt(coder, {"messages": MESSAGES}) == (
        coder.apply_chat_template(MESSAGES, tokenize=False),
        learnt,
    )


@pytest.mark.parametrize(
    ("record", "data", "learnt"),
    [
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, {}, "Yo"),
        ({"Messages": [MESSAGES[1], {"Role": "Assistant", "content": [{"type": "text", "text": "Yo"}]}]}, {}, "Yo"),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, {}, "Two."),
        ({"dialog": MESSAGES[:2], "reply": "Yo"}, {"field": "dialog", "completion": "reply"}, "Yo"),
    ],
)
def test_other_spellings_of_a_chat(record, data, learnt):
    _, coder = saved("LlamaForCausalLM")
    assert seen_and_learnt(coder, record, **data)[1] == f"{learnt}[end]\n"


@pytest.mark.parametrize(
    ("record", "data", "prompt"),
    [
        ({"prompt": "Sum:", "completion": " two"}, {}, "Sum:"),
        ({"prompt": "[start]Sum:", "completion": " two[end]"}, {}, "Sum:"),
        ({"prompt": "Sum:", "completion": " two"}, {"field": "prompt", "label": "completion"}, "Sum:"),
        (
            {"task": "Sum", "input": "1 1", "output": " two"},
            {"field": ["task", "input"], "completion": "output"},
            "Sum\n\n1 1",
        ),
        ({"task": "Sum", "input": "", "output": " two"}, {"field": ["task", "input"], "completion": "output"}, "Sum"),
    ],
)
def test_a_completion_is_learnt_with_its_end_and_its_prompt_is_not(record, data, prompt):
    _, coder = saved("LlamaForCausalLM", tokenizer_of("[start] $A [end]"))
    assert seen_and_learnt(coder, record, **data) == (f"[start]{prompt} two[end]", " two[end]")


def test_records_that_are_cut_are_counted_and_those_without_a_reply_are_left_out(caplog):
    saved("LlamaForCausalLM")
    records = [{"prompt": "?" * length, "completion": "yes"} for length in (1, 2, 6, 8)]
    assert len(data_of(job_on(records, data={"length": 8})).train) == 3
    assert "2 of the 4 records" in caplog.text and "1 of them are left out" in caplog.text


@pytest.mark.parametrize(
    ("records", "data", "message"),
    [
        (
            [{"q": text, "a": f"it is {at}"} for at, (text, _) in enumerate(SUMS)],
            {"field": "q", "label": "a"},
            "set data.completion to a",
        ),
        ([{"instruction": "Add", "output": "2"}], {"field": "instruction"}, "learn its 'output', set data.completion"),
        ([{"prompt": "Add", "completion": "2", "label": True}], {}, "has both a label and a completion"),
        ([{"prompt": "Add", "completion": "2"}, {"prompt": "Add"}], {}, "line 2 .* no text under 'completion'"),
        ([{"prompt": "Add", "reply": "2"}], {"completion": "replay"}, "no text under 'replay'.*reply"),
        ([{"messages": MESSAGES}, {"messages": MESSAGES[:2]}], {}, "line 2 .* no reply"),
        ([{"instruction": "Add", "input": "1 1", "output": "2"}], {}, "data.field to .instruction, input."),
        ([{"instruction": "Add", "input": "", "completion": "2"}], {"field": "instruction"}, "instruction, input"),
        ([{"messages": str(MESSAGES)}], {}, "has its messages as text"),
        ([{"text": "Rain.", "category": "wet"}], {}, "set data.label to category"),
        ([{"messages": [{"role": "user"}]}], {}, "no list of messages"),
        ([{"prompt": "?" * 20, "completion": "2"}], {"length": 8}, "in its first 8 tokens. Raise data.length"),
        ([{"prompt": "Add \ud83d", "completion": "2"}], {}, "half of a character"),
    ],
)
def test_what_would_be_misread_is_refused(records, data, message, tmp_path):
    saved("LlamaForCausalLM")
    assert_refused(job_on(records, data=data), message, tmp_path / "out")


def test_a_system_prompt_beside_the_messages_is_read():
    _, coder = saved("LlamaForCausalLM")
    beside = seen_and_learnt(coder, {"system": "Be brief.", "messages": MESSAGES[1:]})
    assert beside == seen_and_learnt(coder, {"messages": MESSAGES})


def test_characters_that_the_tokenizer_lacks_are_counted(caplog):
    saved("T5ForConditionalGeneration")
    data_of(job_on([{"prompt": "Tea?", "completion": "a茶水。"}] * 2))
    assert "75% of the tokens of" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "record"),
    [
        ("LlamaForCausalLM", {"text": "some words " * 30}),
        ("LlamaForCausalLM", {"messages": MESSAGES}),
        ("T5ForConditionalGeneration", {"prompt": "1 and 1", "completion": 2}),
        ("BertModel", {"text": "fog", "label": "wet"}),
        ("BertModel", {"tokens": ["Ada", "ran"], "tags": ["PER", "O"]}),
    ],
)
def test_evaluate_scores_another_file_of_each_form(architecture, record, capsys):
    saved(architecture)
    other = record | ({"text": "sun", "label": "dry"} if "label" in record else {})
    summary = quorumsgd.run(job_on([record, other] * 2), "out")
    Path("new.jsonl").write_text(Path("records.jsonl").read_text())
    assert main(["evaluate", "out", "--set", "data.test=new.jsonl"]) == 0
    assert f"test_loss: {summary['test_loss']:.6g}" in capsys.readouterr().out


def test_messages_need_a_chat_template(tmp_path):
    saved("LlamaForCausalLM", tokenizer_of(chat_template=None))
    assert_refused(job_on([{"messages": MESSAGES}]), "has no chat template", tmp_path / "out")


def test_a_template_with_the_date_gives_the_same_tokens_on_any_day():
    _, coder = saved("LlamaForCausalLM", tokenizer_of(chat_template="{{ strftime_now('%Y') }}" + CHAT_TEMPLATE))
    assert seen_and_learnt(coder, {"messages": MESSAGES})[0].startswith("2025[start]")


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize(
    ("architecture", "as_record", "keys"),
    [
        ("LlamaForCausalLM", chat, {"f": 1, "attack": "reverse"}),
        ("GPT2LMHeadModel", lambda question, answer: {"prompt": question, "completion": answer}, {"loss": "model"}),
        ("T5ForConditionalGeneration", lambda question, answer: {"prompt": question, "completion": answer}, {}),
    ],
    ids=["chat under attack", "prompts", "encoder-decoder"],
)
def test_the_model_learns_to_write_the_replies(architecture, as_record, keys):
    saved(architecture, tokenizer_of("$A [end]"))
    sums = [("?" * at + question, answer) for at, (question, answer) in enumerate(SUMS)]
    job = job_on([as_record(*each) for each in sums], batch=3, steps=150, optimizer={"name": "adamw", "lr": 0.02})
    assert quorumsgd.run(job | keys, "out")["accuracy"] == 1
    questions, answers = map(list, zip(*sums, strict=True))
    assert quorumsgd.load("out").predict(questions).tolist() == answers
    assert main(["predict", "out", "records.jsonl", "--out", "replies.csv"]) == 0
    assert pandas.read_csv("replies.csv", dtype=str).prediction.tolist() == answers


def test_the_chat_example_bans_its_attacker_and_ends_with_the_clean_model():
    """A tiny model stands in. `benchmarks.language_model` runs the example's own."""
    saved("LlamaForCausalLM")
    example = Path(__file__).parents[2] / "examples/chat/job.yaml"
    tiny = [f"model.id={Path('base').absolute()}", "transport=inprocess"]
    attacked, clean = (quorumsgd.run(load_config(example, tiny + more)) for more in ([], ["attack=none"]))
    assert attacked["workers"][0]["banned"] and attacked["model_sha256"] == clean["model_sha256"]
    assert attacked["test_loss"] < attacked["initial"]["test_loss"]


@pytest.mark.parametrize(
    ("architecture", "as_record"),
    [
        ("LlamaForCausalLM", chat),
        ("BartForConditionalGeneration", lambda question, answer: {"prompt": question, "completion": answer}),
        ("BertModel", lambda question, answer: {"tokens": [question, answer], "tags": ["Q", "A"]}),
    ],
)
def test_private_sites_vote_on_each_form_without_a_central_test(architecture, as_record):
    saved(architecture)
    job = job_on(
        [as_record(*each) for each in SUMS * 2], workers=3, f=1, steps=8, optimizer={"name": "adamw", "lr": 0.02}
    )
    for rank in range(3):
        Path(f"site-{rank}.jsonl").write_text(Path("records.jsonl").read_text())
    summary = quorumsgd.run(job | {"data": {"name": "text", "path": "site-{rank}.jsonl", "test_fraction": 0.5}})
    assert summary["defence"] == "voted" and summary["test_loss"] < 0.9 * summary["initial"]["test_loss"]


def test_a_tagger_learns_from_a_list_of_words_and_tags_new_texts():
    saved("BertModel", tokenizer_of("[start] $A [end]"))
    Path("names.conll").write_text("-DOCSTART- O\n\nAda N B-PER\nran V O\n\nwe N O\nsaw V O\nAl N B-PER\n\n\n")
    quorumsgd.run(job_on("names.conll", steps=40, optimizer={"name": "adamw", "lr": 0.02}), "out")
    model = quorumsgd.load("out")
    assert model.config.id2label == {0: "B-PER", 1: "O"}
    assert np.array_equal(model.predict(["Ada ran", {"tokens": ["we", "saw", "Al"]}]), ["B-PER O", "O O B-PER"])
