"""The same weights as transformers' Trainer, from the same checkpoint and records."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quorumsgd
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.hugging_face.tiny import END, START, exported, job_on, loss_of_each_alone, saved, tokenizer_of

WORDS = ["oak", "birch tree", "fir", "weeping willow", "elm", "copper beech", "yew", "a tall larch"]
STEPS, RATE, CLASSES = 3, 0.05, ["short", "long"]


def replies():
    model, coder = saved("LlamaForCausalLM", tokenizer_of("[start] $A"))
    records = [{"prompt": f"{number}:", "completion": word} for number, word in enumerate(WORDS)]
    examples = []
    for record in records:
        prompt, reply = coder(record["prompt"]).input_ids, coder(record["completion"]).input_ids[1:] + [END]
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    assert examples[0]["input_ids"][0] == START
    return records, examples, transformers.DataCollatorForSeq2Seq(coder), "CausalLM"


def pairs(architecture):
    _, coder = saved(architecture, tokenizer_of("$A [end]"))
    records = [{"prompt": word.upper(), "completion": other} for word, other in zip(WORDS, WORDS[::-1], strict=True)]
    examples = [dict(coder(each["prompt"], text_target=each["completion"])) for each in records]
    return records, examples, transformers.DataCollatorForSeq2Seq(coder), "Seq2SeqLM"


def classes():
    _, coder = saved("BertForSequenceClassification", tokenizer_of("[start] $A [end]"), CLASSES)
    records = [{"text": word, "label": CLASSES[len(word) > 3]} for word in WORDS]
    examples = [{"input_ids": coder(word).input_ids, "labels": int(len(word) > 3)} for word in WORDS]
    return records, examples, transformers.DataCollatorWithPadding(coder), "SequenceClassification"


def tags():
    _, coder = saved("BertForTokenClassification", tokenizer_of("[start] $A [end]"), CLASSES)
    records, examples = [], []
    for words in map(str.split, WORDS):
        records.append({"tokens": words, "ner_tags": [CLASSES[len(word) > 3] for word in words]})
        labels = [label for word in words for label in [int(len(word) > 3)] + [-100] * (len(word) - 1)]
        examples.append({"input_ids": coder("".join(words)).input_ids, "labels": [-100, *labels, -100]})
    return records, examples, transformers.DataCollatorForTokenClassification(coder), "TokenClassification"


CASES = {
    "causal": replies,
    "bart": lambda: pairs("BartForConditionalGeneration"),
    "t5": lambda: pairs("T5ForConditionalGeneration"),
    "classes": classes,
    "tags": tags,
}


def by_the_trainer(model, examples, collator):
    """Each step takes all eight examples as one batch."""
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=len(examples),
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, collator, examples).train()
    return model


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_trainers_and_the_export_has_the_runs_loss(case, lora):
    records, examples, collator, task = CASES[case]()
    recipe = {"optimizer": {"name": "sgd", "lr": RATE}, "worker_momentum": 0, "clip_grad_norm": 1.0, "steps": STEPS}
    job = job_on(records, {"lora": lora}, accumulate=2, f=1, attack="sign_flip", **recipe)
    initial = getattr(transformers, f"AutoModelFor{task}").from_pretrained("base")
    if lora:  # with the same random start
        initial = prepare(load_config(job)).learner.model
    expected = by_the_trainer(copy.deepcopy(initial), examples, collator)

    summary, ours = quorumsgd.run(job, "out"), copy.deepcopy(initial)
    ours.load_state_dict(load_file("out/model.safetensors"))
    before, theirs, got = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (initial, expected, ours))
    assert (got - theirs).norm() < 1e-3 * (theirs - before).norm()
    assert summary["workers"][0]["banned"]
    assert loss_of_each_alone(exported(task), examples) == pytest.approx(summary["test_loss"], rel=1e-4)
    for folder in ("out", "export"):
        assert loss_of_each_alone(quorumsgd.load(folder), examples) == pytest.approx(summary["test_loss"], rel=1e-4)


@pytest.mark.parametrize("lora", [None, 2])
def test_gradient_checkpointing_repeats_the_layers_and_changes_no_bit(lora, monkeypatch):
    records, *_ = replies()
    saved("LlamaForCausalLM", attention_dropout=0.3)
    layer, calls, hashes = transformers.models.llama.modeling_llama.LlamaMLP, [], set()
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *given: calls[-1].append(1) or forward(*given))
    for is_on in (False, True):
        calls.append([])
        hashes.add(quorumsgd.run(job_on(records, {"lora": lora, "gradient_checkpointing": is_on}))["model_sha256"])
    assert len(hashes) == 1 and len(calls[1]) - len(calls[0]) >= 3 * 2  # steps times workers
