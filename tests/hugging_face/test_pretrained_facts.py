"""A checkpoint's classes, padding, tokens and parts stay as it has them."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers

import quorumsgd
from quorumsgd.cli import main
from quorumsgd.data.texts.labels import in_order_of_head
from tests.hugging_face.tiny import (
    END,
    START,
    TOKENS,
    data_of,
    exported,
    job_on,
    loss_of_each_alone,
    saved,
    tokenizer_of,
)
from tests.plain_pytorch.jobs import assert_refused

TEXTS = ["rain", "a dry spell", "hail and sleet", "fog", "sun all day", "wind"]
LEVELS = ["Low", "Medium", "High"]
FAST = {"optimizer": {"name": "adamw", "lr": 0.02}}


def labelled(labels):
    return [{"text": text, "label": labels[at % len(labels)]} for at, text in enumerate(TEXTS)]


def examples_of(coder, numbers):
    return [{"input_ids": coder(text).input_ids, "labels": numbers[at % len(numbers)]} for at, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["high", "low", "medium"], ["low", "medium", "high"]),
        (["high", "low"], ["low", "medium", "high"]),
        ([0, 2], [0, 1, 2]),
        ([1, 2, 3], [1, 2, 3]),
        (["high", "low", "mid"], ["low", "mid", "high"]),
        (["bad", "good"], ["bad", "good"]),
    ],
)
def test_a_class_keeps_the_output_that_the_head_has_for_it(names, order):
    assert in_order_of_head(names, LEVELS) == order


@pytest.mark.parametrize(
    ("labels", "numbers"), [(["high", "LOW", "medium"], [2, 0, 1]), (["High", "Low"], [2, 0]), ([2, 0], [2, 0])]
)
def test_a_fine_tuned_classifier_starts_at_its_own_loss_and_keeps_its_names(labels, numbers):
    model, coder = saved("BertForSequenceClassification", classes=LEVELS)
    summary = quorumsgd.run(job_on(labelled(labels)), "out")
    assert summary["initial"]["test_loss"] == pytest.approx(loss_of_each_alone(model, examples_of(coder, numbers)))
    assert exported("SequenceClassification").config.id2label == dict(enumerate(LEVELS))


@pytest.mark.parametrize("source", ["an object", "private sites"])
def test_the_order_of_the_classes_holds_for_a_model_from_python_and_at_private_sites(source):
    model, coder = saved("BertForSequenceClassification", classes=LEVELS)
    job = job_on(labelled(LEVELS), data={"private": source == "private sites", "tokenizer": "base"})
    summary = quorumsgd.run(job | ({"model": model} if source == "an object" else {}))
    assert summary["initial"]["test_loss"] == pytest.approx(loss_of_each_alone(model, examples_of(coder, [0, 1, 2])))


def test_a_model_that_is_built_after_the_data_is_refused_if_their_classes_differ_in_order(tmp_path):
    saved("BertForSequenceClassification", classes=LEVELS)

    def build(classes):
        return transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=classes)

    job = job_on(labelled(LEVELS), data={"tokenizer": "base"}) | {"model": build}
    assert_refused(job, r"has the classes \['low', 'medium', 'high'\]", tmp_path / "out")


def test_other_classes_than_the_heads_are_named(caplog):
    saved("BertForSequenceClassification", classes=LEVELS)
    quorumsgd.run(job_on(labelled(["Wet", "Dry"])), "out")
    assert "was trained on the classes ('Low', 'Medium', 'High')" in caplog.text and "a new head" in caplog.text
    assert exported("SequenceClassification").config.id2label == {0: "Dry", 1: "Wet"}


@pytest.mark.parametrize(("own", "tokenizers"), [(0, None), (3, "[pad]"), (None, None), (None, "[pad]")])
def test_padding_changes_no_score(own, tokenizers):
    model, coder = saved("LlamaForSequenceClassification", tokenizer_of(pad=tokenizers), LEVELS, pad_token_id=own)
    summary, examples = quorumsgd.run(job_on(labelled(LEVELS), batch=3), "out"), examples_of(coder, [0, 1, 2])
    assert summary["initial"]["test_loss"] == pytest.approx(loss_of_each_alone(model, examples), rel=1e-5)
    model, coder = exported("SequenceClassification"), transformers.AutoTokenizer.from_pretrained("export")
    padded = model(**coder(TEXTS, padding=True, return_tensors="pt"), labels=torch.tensor([0, 1, 2] * 2))
    assert padded.loss.item() == pytest.approx(summary["test_loss"], rel=1e-5)


@pytest.mark.parametrize("architecture", ["BartForSequenceClassification", "BartModel", "T5ForSequenceClassification"])
def test_an_adapter_holds_a_new_head_whatever_its_name(architecture):
    _, coder = saved(architecture, tokenizer_of("[start] $A [end]"), LEVELS)
    summary = quorumsgd.run(job_on(labelled(["dry", "wet"]), {"lora": 2}, **FAST), "out")
    assert main(["export", "out", "--out", "export"]) == 0
    torch.manual_seed(5)
    options = {"num_labels": 2, "ignore_mismatched_sizes": True}
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", **options)
    for model in (peft.PeftModel.from_pretrained(base, "export").eval(), quorumsgd.load("export")):
        assert loss_of_each_alone(model, examples_of(coder, [0, 1])) == pytest.approx(summary["test_loss"], rel=1e-4)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    "architecture",
    ["LlamaForCausalLM", "GPT2LMHeadModel", "BartForConditionalGeneration", "T5ForConditionalGeneration"],
)
def test_added_tokens_get_rows_that_train_and_are_exported(architecture, lora):
    coder = tokenizer_of("$A [end]")
    coder.add_tokens(["<yes>", "<no>"])
    model, _ = saved(architecture, coder)
    records = [{"prompt": "<no>" * at + "?", "completion": "<yes>"} for at in range(4)]
    summary = quorumsgd.run(job_on(records, {"lora": lora}, steps=150, **FAST), "out")
    yes = len(TOKENS)
    if model.config.is_encoder_decoder:
        examples = [{"input_ids": coder(each["prompt"]).input_ids, "labels": [yes, END]} for each in records]
    else:
        prompts = [coder(each["prompt"]).input_ids[:-1] for each in records]
        examples = [{"input_ids": [*each, yes, END], "labels": [-100] * len(each) + [yes, END]} for each in prompts]
    task = "Seq2SeqLM" if model.config.is_encoder_decoder else "CausalLM"
    for trained in (exported(task), quorumsgd.load("export"), quorumsgd.load("out")):
        assert loss_of_each_alone(trained, examples) == pytest.approx(summary["test_loss"], rel=1e-3)
    assert quorumsgd.load("export").predict("?")[0].startswith("<yes>")


@pytest.mark.parametrize("lora", [None, 2])
def test_weights_that_the_config_ties_and_the_checkpoint_has_apart_stay_apart(lora):
    model, coder = saved("T5ForConditionalGeneration")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("base")
    summary = quorumsgd.run(job_on([{"prompt": text, "completion": "wet"} for text in TEXTS], {"lora": lora}), "out")
    examples = [dict(coder(text, text_target="wet")) for text in TEXTS]
    assert summary["initial"]["test_loss"] == pytest.approx(loss_of_each_alone(model, examples))
    for trained in (exported("Seq2SeqLM"), quorumsgd.load("export"), quorumsgd.load("out")):
        assert loss_of_each_alone(trained, examples) == pytest.approx(summary["test_loss"], rel=1e-4)


def test_the_manuals_lines_give_an_adapter_its_classes():
    _, coder = saved("LlamaForSequenceClassification", classes=LEVELS, pad_token_id=None)
    summary = quorumsgd.run(job_on(labelled(["dry", "wet"]), {"lora": 2}, **FAST), "out")
    assert main(["export", "out", "--out", "adapter"]) == 0
    page = (Path(__file__).parents[2] / "docs/how-to/language-models.md").read_text()
    names = {"transformers": transformers, "peft": peft, "id": "base"}
    exec("config =" + page.partition("```python\nconfig =")[2].partition("```")[0], names)
    outputs = names["model"](**coder(TEXTS, padding=True, return_tensors="pt"), labels=torch.tensor([0, 1] * 3))
    assert outputs.loss.item() == pytest.approx(summary["test_loss"], rel=1e-4)
    assert names["model"].config.id2label == {0: "dry", 1: "wet"}


def test_a_classifier_is_refused_on_text_without_labels(tmp_path):
    saved("BertForSequenceClassification", classes=LEVELS)
    assert_refused(job_on([{"text": "fog", "mood": "Low"}]), "the model is a classifier", tmp_path / "out")


def test_another_models_tokenizer_is_refused(tmp_path):
    saved("LlamaForCausalLM", vocab_size=50)
    assert_refused(job_on([{"text": "some words " * 30}]), "Set data.tokenizer to its own", tmp_path / "out")


@pytest.mark.parametrize("loss", [{}, {"loss": "model"}])
def test_an_encoder_decoder_model_starts_at_its_own_loss_on_your_own_data(loss):
    model, _ = saved("BartForConditionalGeneration")
    sources = torch.randint(4, 60, (6, 5), generator=torch.Generator().manual_seed(0))
    labels = sources.flip(1).where(torch.arange(5) <= torch.arange(6)[:, None], -100)
    samples = [{"input_ids": source, "labels": label} for source, label in zip(sources, labels, strict=True)]
    summary = quorumsgd.run(job_on([]) | {"data": (samples, samples)} | loss)
    outputs = model(input_ids=sources, labels=labels)
    assert summary["initial"]["test_loss"] == pytest.approx(outputs.loss.item())
    assert summary["initial"]["accuracy"] == (outputs.logits.argmax(-1) == labels).sum().item() / 20


def test_tags_in_your_own_data_are_not_taken_for_the_axis_of_the_classes():
    model, _ = saved("BertForTokenClassification", classes=LEVELS)
    tokens, labels = torch.randint(4, 60, (4, 3)), torch.randint(3, (4, 3))  # as many tokens as classes
    samples = [{"input_ids": row, "labels": tags} for row, tags in zip(tokens, labels, strict=True)]
    summary = quorumsgd.run(job_on([]) | {"data": (samples, samples)})
    assert summary["initial"]["test_loss"] == pytest.approx(model(tokens, labels=labels).loss.item())


@pytest.mark.parametrize(
    ("model", "message"), [({}, "has an encoder and a decoder"), ({"task": "causal"}, "has an encoder and a decoder")]
)
def test_an_encoder_is_never_left_out(model, message, tmp_path):
    saved("BartForConditionalGeneration")
    assert_refused(job_on([{"text": "some words " * 30}], model), message, tmp_path / "out")


@pytest.mark.parametrize(
    ("template", "special", "expected"),
    [
        ("[start] $A", True, [START, 4, 5, END, START, 6, END]),
        ("[start] $A [end]", True, [START, 4, 5, END, START, 6, END]),
        ("$A", True, [4, 5, END, 6, END]),
        ("[start] $A", False, [4, 5, END, 6, END]),
    ],
)
def test_each_document_gets_its_tokenizers_own_tokens_and_one_end(template, special, expected):
    saved("LlamaForCausalLM", tokenizer_of(template))
    job = job_on([{"text": "ab"}, {"text": "c"}], data={"length": len(expected), "special_tokens": special}, workers=1)
    assert data_of(job).trial_batch(1).inputs.tolist() == [expected]


@pytest.mark.parametrize("loss", [{}, {"loss": "model"}])
def test_a_mixture_of_experts_trains_with_its_balancing_loss_and_has_a_perplexity(loss):
    model, coder = saved("MixtralForCausalLM", output_router_logits=True)
    Path("text.txt").write_text(text := " ".join(TEXTS)[:48])
    job = job_on("text.txt", data={"length": 12}, workers=1, batch=4, steps=1, optimizer="sgd", worker_momentum=0)
    summary = quorumsgd.run(job | {"metrics": ["perplexity"]} | loss, "out")
    tokens = torch.tensor(coder(text).input_ids).view(4, 12)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    logits = model(tokens).logits[:, :-1]
    plain = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()
    assert summary["perplexity"] == pytest.approx(math.exp(plain), rel=1e-4)
    assert summary["accuracy"] == pytest.approx((logits.argmax(-1) == tokens[:, 1:]).float().mean().item())


def test_an_export_keeps_the_cache_that_generation_needs():
    saved("LlamaForCausalLM")
    quorumsgd.run(job_on([{"text": "some words " * 30}]), "out")
    assert main(["export", "out", "--out", "export"]) == 0
    assert json.loads(Path("export/config.json").read_text())["use_cache"] is True


def test_a_run_of_format_1_keeps_its_sorted_classes_and_its_bare_documents():
    saved("LlamaForSequenceClassification", tokenizer_of("[start] $A"), LEVELS)
    data = {"tokenizer": "base", "length": 5}
    assert data_of(job_on(labelled(LEVELS), data=data, format=1)).notes["classes"] == ["high", "low", "medium"]
    saved("LlamaForCausalLM", tokenizer_of("[start] $A"))
    job = job_on([{"text": "ab", "completion": "d"}, {"text": "c"}], data=data, workers=1, format=1)
    assert data_of(job).trial_batch(1).inputs.tolist() == [[4, 5, END, 6, END]]
