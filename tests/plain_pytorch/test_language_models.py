"""Hugging Face's models and text files. The small GPT-2 has distilgpt2's architecture and random weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from quorumsgd import run
from quorumsgd.cli import main
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.plain_pytorch.jobs import assert_refused, assert_saved, plain_loop
from tests.plain_pytorch.small_gpt import SENTENCES, WORDS, job_on

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

TOKENS = torch.tensor([[WORDS.index(word) for word in sentence.split()] for sentence in SENTENCES])


def next_token_loss(model):
    return model(TOKENS, labels=TOKENS).loss


@pytest.mark.parametrize("is_built", [False, True])
def test_by_default_a_pretrained_model_is_fine_tuned_as_by_a_plain_adamw_loop(is_built, small, tmp_path):
    job = {key: value for key, value in job_on(small).items() if key not in ("optimizer", "worker_momentum")}
    model = transformers.AutoModelForCausalLM.from_pretrained(small)
    summary = run(job | ({"model": model} if is_built else {}), tmp_path)
    assert summary["initial"]["test_loss"] == pytest.approx(next_token_loss(model).item())
    expected = plain_loop(model, next_token_loss, torch.optim.AdamW(model.parameters(), lr=5e-5))
    assert_saved(tmp_path, expected)
    assert summary["test_loss"] < summary["initial"]["test_loss"]


@pytest.mark.parametrize(("lora", "given", "rate"), [(2, "auto", 2e-4), (None, {"lr": 1e-4}, 1e-4)])
def test_the_fine_tuning_rate_suits_an_adapter_and_can_be_set(lora, given, rate, small):
    optimizer = prepare(load_config(job_on(small, lora=lora) | {"optimizer": given})).config.optimizer
    assert (optimizer.name, optimizer.options["lr"]) == ("adamw", rate)


def test_a_rate_for_sgd_does_not_go_to_a_pretrained_models_adamw(small, tmp_path):
    assert_refused(job_on(small) | {"optimizer": {"lr": 0.05}}, "set optimizer.name", tmp_path)


@pytest.mark.parametrize("form", ["text", "text with the model's loss", "dicts with the model's loss"])
def test_a_causal_model_gets_the_weights_and_the_perplexity_of_a_plain_loop(form, small, tmp_path):
    job = job_on(small) | {"metrics": ["perplexity"]} | ({} if form == "text" else {"loss": "model"})
    if form.startswith("dicts"):
        job["data"] = ([{"input_ids": row, "labels": row} for row in TOKENS],) * 2
    summary, model = run(job, tmp_path), transformers.AutoModelForCausalLM.from_pretrained(small)
    assert_saved(tmp_path, plain_loop(model, next_token_loss))
    outputs = model(TOKENS, labels=TOKENS)
    assert summary["perplexity"] == pytest.approx(outputs.loss.exp().item(), rel=1e-4)
    assert summary["accuracy"] == pytest.approx(outputs.logits[:, :-1].argmax(-1).eq(TOKENS[:, 1:]).sum().item() / 56)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_classifier_of_json_lines_exports_as_its_ecosystem_loads_it(lora, small, tmp_path):
    texts = [f"{start} was {word}" for start in ("the film", "a meal", "film", "meal") for word in ("good", "bad")]
    lines = (json.dumps({"Text": text, "Label": "Praise" if "good" in text else "blame"}) for text in texts)
    Path(small, "reviews.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    job = job_on(small, "reviews.jsonl", lora=lora) | {"optimizer": {"name": "adam", "lr": 0.02}, "steps": 20}
    summary = run(job, tmp_path / "out")
    assert summary["accuracy"] == 1 and summary["preprocessing"]["classes"] == ["blame", "praise"]
    export = str(tmp_path / "export")
    assert main(["export", str(tmp_path / "out"), "--out", export]) == 0
    loader = peft.AutoPeftModelForSequenceClassification if lora else transformers.AutoModelForSequenceClassification
    model, tokenizer = loader.from_pretrained(export), transformers.AutoTokenizer.from_pretrained(export)
    logits = torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in texts])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 0] * 4))
    assert loss.item() == pytest.approx(summary["test_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\nnot json', "line 2 .* is no JSON object"),
        ('{"body": "a"}', "has no text under 'text'"),
        ('{"text": "a", "label": 1}\n{"text": "b"}', "line 2 .* has no label"),
        ('{"text": "a film"}', "has 2 tokens, and needs 8"),
    ],
)
def test_a_slip_in_json_lines_is_named(content, message, small, tmp_path):
    (tmp_path / "slip.jsonl").write_text(content)
    assert_refused(job_on(small, tmp_path / "slip.jsonl"), message, tmp_path / "out")


def test_peft_loads_the_examples_adapter_and_measures_the_same(commands, tmp_path):
    """It is cut to a few steps. `benchmarks.language_model` runs it whole."""
    example = Path("examples/language_model.yaml").absolute()
    cut = ["steps=3", "batch=1", "data.test_fraction=0.02", "optimizer.lr=0.005"]
    commands.start("run", example, *(f"--set={each}" for each in cut), "--out", "out").succeeds(300)
    commands.start("export", "out", "--out", "adapter").succeeds(300)
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size < 3e6
    tokens = prepare(load_config(example, cut)).data.trial_batch(5).inputs
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    trained = model(tokens, labels=tokens).loss.exp().item()
    assert trained == pytest.approx(json.loads((tmp_path / "out/summary.json").read_text())["perplexity"], rel=1e-3)
    with model.disable_adapter():
        assert model(tokens, labels=tokens).loss.exp().item() > 1.02 * trained


def test_an_adapter_holds_the_layers_that_its_base_has_no_weights_for(small, tmp_path, capsys):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=11, **sizes)).save_pretrained(tmp_path / "bert")
    texts, labels = ["good", "was bad", "a meal was"], [0, 1, 2]
    lines = (json.dumps({"text": text, "label": label}) for text, label in zip(texts, labels, strict=True))
    Path(small, "three.jsonl").write_text("\n".join(lines))
    job = job_on(small, "three.jsonl", id=str(tmp_path / "bert"), lora=2)
    summary = run(job | {"optimizer": {"name": "adam", "lr": 0.05}}, tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "--out", export := str(tmp_path / "export")]) == 0
    assert "num_labels=3" in capsys.readouterr().out
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(export, num_labels=3)
    logits = model(
        **transformers.AutoTokenizer.from_pretrained(export)(texts, padding=True, return_tensors="pt")
    ).logits
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    assert loss.item() == pytest.approx(summary["test_loss"], rel=1e-3)


def test_a_mistyped_lora_target_is_refused(small, tmp_path):
    assert_refused(job_on(small, lora=2, lora_targets=["c_attn", "c_prj"]), "no layer 'c_prj'.*c_proj", tmp_path)


@pytest.mark.parametrize(
    ("file", "line", "advice"),
    [
        ("reviews.csv", "the film was good , 1", "has only a header"),
        ("keyed.jsonl", '{"text": "good", "labels": 1}', "data.label"),
    ],
)
def test_labels_that_would_go_unread_are_refused(small, tmp_path, file, line, advice):
    Path(small, file).write_text("\n".join([line] * 20))
    job = job_on(small, file)
    assert_refused(job, advice, tmp_path)
    assert prepare(load_config(job, ["data.is_table=false", "data.label=null"])).data.is_causal


def test_an_adapter_on_weights_from_start_from_is_exported_with_them(small, tmp_path):
    job = job_on(small, lora=2)
    weights = prepare(load_config(job)).learner.model.state_dict()
    save_file({name: 2 * tensor for name, tensor in weights.items()}, tmp_path / "start.safetensors")
    summary = run(job | {"start_from": tmp_path / "start.safetensors"}, tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "--out", str(tmp_path / "export")]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert next_token_loss(model).item() == pytest.approx(summary["test_loss"], rel=1e-4)
