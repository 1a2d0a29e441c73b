"""A trained Hugging Face model, from the files that a run or an export has of it."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from quorumsgd.errors import needs_extra
from quorumsgd.models.hugging_face import ADAPTER_CONFIG, SAFE_LOADING, loading

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def save_outline(model: Any, folder: Path) -> None:
    """Write all that the model is built from, except its weights."""
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    for adapter in getattr(model, "peft_config", {}).values():
        adapter.save_pretrained(folder)


def from_outline(folder: Path, options: Mapping[str, Any], has_base_weights: bool) -> nn.Module:
    """Build the model. Unless it is to have its base's weights, it has random ones and needs no hub."""
    with needs_extra("text", "model hugging_face"):
        import peft
    with loading(options["id"]) as transformers, warnings.catch_warnings(action="ignore"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = options["id"]  # an exported adapter names it as its base
        kind, dtype = getattr(transformers, config.architectures[0]), getattr(torch, options.get("dtype", "float32"))
        model = _base(kind, config, dtype, options) if has_base_weights else kind._from_config(config, dtype=dtype)
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        if (folder / ADAPTER_CONFIG).exists():
            model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))
    return model  # type: ignore[no-any-return]


def untie_as_stored(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """A config may tie weights that its checkpoint has apart, as flan-t5's does. One would overwrite the other."""
    first_names: dict[int, str] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        first = first_names.setdefault(id(weight), name)
        if name != first and {name, first} <= stored.keys() and not stored[name].equal(stored[first]):
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, nn.Parameter(weight.clone(), weight.requires_grad))


def from_export(folder: Path, build: Callable[[], Any]) -> nn.Module:
    """Load what `save_pretrained` wrote. `build` gives the job's initial model, which an adapter needs."""
    if (folder / ADAPTER_CONFIG).exists():
        with needs_extra("text", "an adapter"):
            import peft
        model = build()
        peft.set_peft_model_state_dict(model, load_file(folder / ADAPTER_WEIGHTS))
        return model  # type: ignore[no-any-return]
    (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    with loading(folder) as transformers:
        kind = getattr(transformers, architecture, None) or type(build())
        return kind.from_pretrained(folder, dtype="auto", use_safetensors=True)  # type: ignore[no-any-return]


def _base(kind: Any, config: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    """The adapter has the weights of whatever is new: a head, or the rows of added tokens."""
    changed = {
        name: getattr(config, name) for name in ("id2label", "label2id", "pad_token_id") if hasattr(config, name)
    }
    loaded = {"dtype": dtype, "revision": options.get("revision"), "ignore_mismatched_sizes": True}
    model = kind.from_pretrained(options["id"], **loaded, **changed, **SAFE_LOADING)
    tokens = config.get_text_config().vocab_size
    if tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens)
    return model
