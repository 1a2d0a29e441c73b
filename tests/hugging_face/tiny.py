"""Tiny models with random weights and no dropout, a tokenizer of single characters, and jobs on them."""

import json
import string
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from quorumsgd.cli import main
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare

SPECIAL = ["[pad]", "[start]", "[end]", "[unknown]"]
PAD, START, END = 0, 1, 2
TOKENS = [*SPECIAL, *string.ascii_letters, *string.digits, *" \n.,:?<>/", *"абвгдежзиклмнопрстуя"]
CHAT_TEMPLATE = (
    "[start]{% for each in messages %}<{{ each.role }}>{{ each.content }}[end]\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_STACK |= {"initializer_range": 0.2}
_BART = {"d_model": 16, "dropout": 0.0, "init_std": 0.2, "decoder_start_token_id": END, "forced_eos_token_id": None}
_BART |= {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 24))}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
SIZES = {
    "Llama": _STACK,
    "Mixtral": _STACK | {"num_key_value_heads": 2, "num_local_experts": 3, "router_aux_loss_coef": 0.5},
    "Bert": _STACK | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "GPT2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "Bart": _BART,
    "T5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    | {"decoder_start_token_id": PAD},
}


def tokenizer_of(template="$A", pad="[pad]", chat_template=CHAT_TEMPLATE):
    characters = Tokenizer(models.WordLevel({token: at for at, token in enumerate(TOKENS)}, "[unknown]"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"), decoders.Fuse()
    added = [("[start]", START), ("[end]", END)]
    characters.post_processor = processors.TemplateProcessing(single=template, special_tokens=added)
    named = {"bos_token": "[start]", "eos_token": "[end]", "unk_token": "[unknown]"} | (
        {"pad_token": pad} if pad else {}
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=chat_template, **named)


def saved(architecture, tokenizer=None, classes=None, **changes):
    """Write a model and its tokenizer to the folder `base`."""
    kind, family = getattr(transformers, architecture), next(name for name in SIZES if architecture.startswith(name))
    options = {"vocab_size": len(TOKENS), "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
    if classes:
        options |= {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    torch.manual_seed(0)
    model, tokenizer = kind(kind.config_class(**SIZES[family] | options | changes)), tokenizer or tokenizer_of()
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return model.eval(), tokenizer


def job_on(records, model=(), data=(), **keys):
    """A string names a file. All records serve for the test too."""
    if not isinstance(records, str):
        Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    path = records if isinstance(records, str) else "records.jsonl"
    job = {"model": {"name": "hugging_face", "id": "base", **dict(model)}, "transport": "inprocess"}
    job["data"] = {"name": "text", "path": path, "test": path, **dict(data)}
    return job | {"workers": 2, "batch": 2, "steps": 3, "checkpoint_every": 0} | keys


def data_of(job):
    return prepare(load_config(job)).data


def exported(task, **options):
    """Export the run in `out`, and load it as transformers or peft does."""
    assert main(["export", "out", "--out", "export"]) == 0
    is_adapter = Path("export/adapter_config.json").exists()
    loader = getattr(peft, f"AutoPeftModelFor{task}") if is_adapter else getattr(transformers, f"AutoModelFor{task}")
    return loader.from_pretrained("export", **options).eval()


@torch.no_grad()
def loss_of_each_alone(model, examples):
    """The mean over all labels of the model's own loss, with no padding."""
    total = count = 0
    for example in examples:
        given = {name: torch.tensor([value]) for name, value in example.items()}
        is_shifted = model.can_generate() and not model.config.is_encoder_decoder
        labels = int(((given["labels"][:, 1:] if is_shifted else given["labels"]) != -100).sum())
        total, count = total + labels * model(**given).loss.item(), count + labels
    return total / count
