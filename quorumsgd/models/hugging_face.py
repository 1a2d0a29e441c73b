import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.samples import Data, in_order
from quorumsgd.data.texts.coder import load_tokenizer
from quorumsgd.data.texts.forms import WORDS
from quorumsgd.data.texts.labels import suits_head
from quorumsgd.errors import InputError, cause, needs_extra, shown, suggest
from quorumsgd.models.pretrained import facts_of_config
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count, HubName, Positive, Share

log = logging.getLogger("quorumsgd")

TaskName = Literal["causal", "seq2seq", "classification", "token_classification"]
ADAPTER_CONFIG = "adapter_config.json"
HEADS = ("classifier", "score")  # that peft trains whole
SAFE_LOADING = {"use_safetensors": True, "trust_remote_code": False}
SAFE_LOADING["use_kernels"] = False  # on a GPU, each worker would fetch code from the hub and run it


class Task(NamedTuple):
    loader: str  # in transformers
    adapter: str  # in peft
    data: str


TASKS: dict[TaskName, Task] = {
    "causal": Task("AutoModelForCausalLM", "CAUSAL_LM", "text to continue"),
    "seq2seq": Task("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM", "a reply to each text, and the model has an encoder"),
    "classification": Task("AutoModelForSequenceClassification", "SEQ_CLS", "a class for each sample"),
    "token_classification": Task("AutoModelForTokenClassification", "TOKEN_CLS", "a tag for each word"),
}


def _facts(options: Mapping[str, Any]) -> Pretrained:
    if Path(options["id"], ADAPTER_CONFIG).exists() and not Path(options["id"], "config.json").exists():
        raise InputError(
            f"model.id: {options['id']} is an adapter. Name its base model, and set start_from to its run's model file."
        )
    with loading(options["id"]) as transformers:
        config = transformers.AutoConfig.from_pretrained(
            options["id"], revision=options.get("revision"), trust_remote_code=False
        )
    return facts_of_config(config, config.architectures or [])


@MODELS.register("hugging_face", "hf", has_own_format=True, facts=_facts)
def hugging_face(
    data_set: Data,
    id: HubName,
    task: TaskName | None = None,
    lora: Count | None = None,
    lora_alpha: Positive | None = None,
    lora_dropout: Share = 0.0,
    lora_targets: list[str] | Literal["all-linear"] | None = None,
    gradient_checkpointing: bool = False,
    dtype: Literal["float32", "bfloat16"] = "float32",
    revision: str | None = None,
) -> nn.Module:
    """A [language model](language-models.md) from the hub or a folder. `lora` is the rank of an adapter."""
    task = _task_of(data_set, task, id)
    options = {"dtype": getattr(torch, dtype), "revision": revision, **_head(data_set, task, id), **SAFE_LOADING}
    with loading(id) as transformers:
        loader = getattr(transformers, TASKS[task].loader)
        model, report = loader.from_pretrained(id, output_loading_info=True, **options)
        new_tokens = _make_room_for_added_tokens(model, data_set, id)
    model.config.architectures = [type(model).__name__]
    _check_fit(model, report, data_set, task, id)
    if task == "classification" and (getattr(model.config, "pad_token_id", None) or 0) <= 0:
        model.config.pad_token_id = data_set.notes.get("pad_token_id", getattr(model.config, "pad_token_id", None))
    if gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"model {id} has no gradient checkpointing. Remove model.gradient_checkpointing.")
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # transformers 5 has renamed it
    if lora is None:
        return model  # type: ignore[no-any-return]
    with needs_extra("text", "model.lora"):
        import peft
    _check_targets(model, lora_targets if isinstance(lora_targets, list) else [], id)
    adapter = peft.LoraConfig(
        task_type=TASKS[task].adapter,
        r=lora,
        lora_alpha=lora_alpha or 2 * lora,
        lora_dropout=lora_dropout,
        target_modules=lora_targets or "all-linear",
        exclude_modules=list(HEADS) if task == "token_classification" else None,  # all-linear would take them
        modules_to_save=_new_layers(report, data_set) or None,
        trainable_token_indices=dict.fromkeys(_embeddings(model), new_tokens) if new_tokens else None,
        revision=revision,
    )
    with warnings.catch_warnings(action="ignore"):  # peft says that it has noticed GPT-2's transposed layers
        return peft.get_peft_model(model, adapter)  # type: ignore[no-any-return]


@contextmanager
def loading(name: object) -> Iterator[Any]:
    """Give transformers, made quiet: every process would draw a progress bar, and report that the head is new."""
    with needs_extra("text", "model hugging_face"):
        import transformers
    logs = transformers.utils.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"model.id: cannot load {name}: {cause(error).splitlines()[0]}\n"
            "Name a model on the hub or a folder, with safetensors weights, whose code is part of transformers."
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def _task_of(data: Data, given: TaskName | None, name: str) -> TaskName:
    facts = data.pretrained or Pretrained()
    if given == "causal" and facts.is_encoder_decoder:
        raise InputError(f"model.task is causal, and would leave out the encoder of {name}. Remove model.task.")
    needed: TaskName
    if data.is_causal:
        needed = "causal"
    elif "kind" in data.notes:
        needed = "token_classification" if data.notes["kind"] == WORDS else "seq2seq"
    elif data.classes is not None:
        needed = "classification"
    elif facts.head == "token_classification":
        needed = given or facts.head
    else:
        needed = given or ("seq2seq" if facts.is_encoder_decoder else "causal")
    if given not in (None, needed):
        raise InputError(
            f"model.task is {given}, and the data is {TASKS[needed].data}. Remove model.task, or mend data.label."
        )
    return needed


def _head(data: Data, task: TaskName, name: str) -> dict[str, Any]:
    """Return the options for a head with the data's classes, unless the model has been trained with those."""
    if task != "classification" and task != "token_classification":
        return {}
    own = (data.pretrained or Pretrained()).classes_of(task)
    classes = data.notes.get("classes") or range(_class_count(data, task, len(own)))
    has_names = not all(re.fullmatch(r"LABEL_\d+|\d+", each) for each in own)
    if suits_head(classes, own):
        if has_names and data.notes.get("classes") == list(range(len(own))):
            log.warning(f"the labels are numbers, and are read in the order of model {name}: {shown(own)}.")
        return {}
    names = [str(data.notes.get("spellings", {}).get(each, each)) for each in classes]
    if has_names:
        is_kept = len(own) == len(names)
        fate = "its outputs take those in that order; for another, use its names" if is_kept else "it gets a new head"
        log.warning(f"model {name} was trained on the classes {shown(own)}. The data has {shown(names)}, so {fate}.")
    places = {each: place for place, each in enumerate(names)}
    options = {"id2label": dict(enumerate(names)), "label2id": places, "ignore_mismatched_sizes": True}
    return options | {"problem_type": None}


def _class_count(data: Data, task: TaskName, of_head: int) -> int:
    """For the user's own data, whose classes have only numbers."""
    if task == "classification":
        return max(data.classes, of_head) if data.classes else 1
    batches = (batch for part in (data.train, data.test) if part for batch in in_order(part))
    return max(of_head, *(int(batch.targets.max()) + 1 for batch in batches if batch.targets is not None), 2)


def _make_room_for_added_tokens(model: Any, data: Data, name: str) -> list[int]:
    """Return those that get new rows."""
    tokens, known = data.notes.get("vocabulary", 0), model.get_input_embeddings().num_embeddings
    if tokens <= known:
        return []
    if load_tokenizer(data.notes["tokenizer"]).vocab_size > known:
        raise InputError(
            f"the tokenizer has {tokens:,} tokens, and model {name} {known:,}. Set data.tokenizer to its own."
        )
    model.resize_token_embeddings(tokens)
    return list(range(known, tokens))


def _embeddings(model: Any) -> list[str]:
    """Return the layers that have a row for each token. peft follows tied weights itself."""
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [first] if last is None or last.weight is first.weight else [first, last]
    return [name for name, layer in model.named_modules() if any(layer is each for each in layers)]


def _new_layers(report: dict[str, Any], data: Data) -> list[str]:
    """They start at random, so an adapter must hold them. peft adds its HEADS itself."""
    resized = [key for key, *_ in report["mismatched_keys"]] if data.pretrained else []
    layers = {key.rpartition(".")[0] for key in (*report["missing_keys"], *resized)}
    return sorted(layer for layer in layers if layer and not layer.partition(".")[0].endswith(HEADS))


def _check_targets(model: nn.Module, targets: list[str], name: str) -> None:
    for target in targets:
        if not any(f".{path}".endswith(f".{target}") for path, _ in model.named_modules()):
            layers = {path.rpartition(".")[2] for path, layer in model.named_modules() if hasattr(layer, "weight")}
            raise InputError(
                f"model.lora_targets: model {name} has no layer {shown(target)}. {suggest(target, layers)}"
            )


def _check_fit(model: Any, report: dict[str, Any], data: Data, task: TaskName, name: str) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING as MASKED

    config, most = model.config, facts_of_config(model.config, []).positions
    if most and data.notes.get("length", 0) > most:
        raise InputError(f"data.length is {data.notes['length']}, and model {name} takes {most} tokens. Lower it.")
    if task == "causal" and getattr(config, "is_decoder", None) is False and type(config) in MASKED:
        raise InputError(
            f"model {name} sees the tokens that it is to predict. Name a causal one, such as GPT-2, "
            "or for tags in your own data set model.task to token_classification."
        )
    if task == "classification" and data.classes and config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            f"model {name} is for {config.problem_type}, and the data has one class for each sample. "
            "Name another model, or change problem_type in its config.json."
        )
    if "pad_token_id" in data.notes and data.pretrained and config.model_type in ("xlnet", "funnel"):
        raise InputError(
            f"model {name} needs inputs besides the tokens and their mask, which data text does not give. "
            "Tokenize in your own data, and return all that the tokenizer does."
        )
    body = f"{model.base_model_prefix}."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(body) and "pooler" not in key):
        log.warning(f"model {name} has no weights for {missing[0]} and {len(missing) - 1} more, which start at random.")
