import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import nn

from quorumsgd.data.samples import Data
from quorumsgd.errors import InputError, cause, needs_extra, shown, suggest
from quorumsgd.registry import MODELS
from quorumsgd.registry.options import Count, HubName, Positive, Share

log = logging.getLogger("quorumsgd")

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@MODELS.register("hugging_face", "hf", has_own_format=True)
def hugging_face(
    data_set: Data,
    id: HubName,
    task: Literal["causal", "classification"] | None = None,
    lora: Count | None = None,
    lora_alpha: Positive | None = None,
    lora_dropout: Share = 0.0,
    lora_targets: list[str] | Literal["all-linear"] | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    revision: str | None = None,
) -> nn.Module:
    """A [language model](language-models.md) from the hub or a folder. `lora` is the rank of an adapter."""
    with needs_extra("text", "model hugging_face"):
        import transformers
    has_classes = data_set.classes is not None and not data_set.is_causal
    is_causal = not has_classes if task is None else task == "causal"
    if has_classes if is_causal else data_set.is_causal:
        kind = "a class for each sample" if has_classes else "text to continue"
        raise InputError(f"model.task is {task}, and the data is {kind}. Remove model.task, or mend data.label.")
    options = {"dtype": getattr(torch, dtype), "revision": revision} | ({} if is_causal else _head(data_set))
    options["use_kernels"] = False  # on a GPU, each worker would fetch code from the hub and run it
    try:
        with _quiet(transformers):
            model, report = _loader(transformers, is_causal).from_pretrained(
                id, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
            )
    except Exception as error:
        raise InputError(
            f"model.id: cannot load {id}: {cause(error).splitlines()[0]}\n"
            "Name a model on the hub or a folder, with safetensors weights, whose code is part of transformers."
        ) from error
    _check_fit(model, report, data_set, is_causal, id)
    if is_causal:
        model.config.use_cache = False
    elif model.config.pad_token_id is None:
        model.config.pad_token_id = data_set.notes.get("pad_token_id")
    if lora is None:
        return model  # type: ignore[no-any-return]
    with needs_extra("text", "model.lora"):
        import peft
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM" if is_causal else "SEQ_CLS",
        r=lora,
        lora_alpha=lora_alpha or 2 * lora,
        lora_dropout=lora_dropout,
        target_modules=lora_targets or "all-linear",
        modules_to_save=_layers_without_weights(report) or None,
    )
    for target in lora_targets if isinstance(lora_targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            layers = {name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "weight")}
            raise InputError(f"model.lora_targets: model {id} has no layer {shown(target)}. {suggest(target, layers)}")
    with warnings.catch_warnings(action="ignore"):  # peft says that it has noticed GPT-2's transposed layers
        return peft.get_peft_model(model, adapter)  # type: ignore[no-any-return]


def save_outline(model: Any, folder: Path) -> None:
    """Write all that the model is built from, except its weights."""
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    for adapter in getattr(model, "peft_config", {}).values():
        adapter.save_pretrained(folder)


def from_outline(folder: Path, options: Mapping[str, Any], is_causal: bool) -> nn.Module:
    """Build the model with random weights, and without the hub."""
    with needs_extra("text", "model hugging_face"):
        import peft
        import transformers
    with _quiet(transformers), warnings.catch_warnings(action="ignore"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = options["id"]  # an exported adapter names it as its base
        dtype = getattr(torch, options.get("dtype", "float32"))
        model = _loader(transformers, is_causal).from_config(config, dtype=dtype, trust_remote_code=False)
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        if (folder / ADAPTER_CONFIG).exists():
            model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))
    return model  # type: ignore[no-any-return]


def from_export(folder: Path, build: Callable[[], Any]) -> nn.Module:
    """Load what `save_pretrained` wrote. `build` gives the job's initial model, which an adapter needs."""
    with needs_extra("text", "a Hugging Face folder"):
        import peft
        import transformers
    if (folder / ADAPTER_CONFIG).exists():
        model = build()
        peft.set_peft_model_state_dict(model, load_file(folder / ADAPTER_WEIGHTS))
        return model  # type: ignore[no-any-return]
    (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    kind = getattr(transformers, architecture, None) or type(build())
    with _quiet(transformers):
        return kind.from_pretrained(folder, dtype="auto", use_safetensors=True)  # type: ignore[no-any-return]


def _loader(transformers: Any, is_causal: bool) -> Any:
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSequenceClassification


def _layers_without_weights(report: dict[str, Any]) -> list[str]:
    """They start at random, so an adapter must hold them. peft adds a classifier's head itself."""
    layers = {key.rpartition(".")[0] for key in report["missing_keys"]}
    return sorted(layer for layer in layers if layer and not layer.partition(".")[0].endswith(("classifier", "score")))


def _head(data: Data) -> dict[str, Any]:
    names = [str(name) for name in data.notes.get("classes") or range(data.classes or 1)]
    places = {name: place for place, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": places, "ignore_mismatched_sizes": True}


def _check_fit(model: Any, report: dict[str, Any], data: Data, is_causal: bool, name: str) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING as MASKED

    tokens, known = data.notes.get("vocabulary", 0), model.get_input_embeddings().num_embeddings
    if tokens > known:
        raise InputError(
            f"the tokenizer has {tokens:,} tokens, and model {name} {known:,}. Set data.tokenizer to its own."
        )
    most = getattr(model.config, "max_position_embeddings", None)
    if most and data.notes.get("length", 0) > most:
        raise InputError(f"data.length is {data.notes['length']}, and model {name} takes {most} tokens. Lower it.")
    if is_causal and getattr(model.config, "is_decoder", None) is False and type(model.config) in MASKED:
        raise InputError(f"model {name} sees the tokens that it is to predict. Name a causal one, such as GPT-2.")
    body = f"{model.base_model_prefix}."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(body) and "pooler" not in key):
        log.warning(f"model {name} has no weights for {missing[0]} and {len(missing) - 1} more, which start at random.")


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Every process would draw a progress bar, and report that the head is new."""
    logs = transformers.utils.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
