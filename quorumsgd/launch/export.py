"""Writes a model as its ecosystem loads it."""

from pathlib import Path
from typing import Any

import torch

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.launch.stored_model import StoredModel
from quorumsgd.record.layout import CONFIG, MODEL, SUMMARY
from quorumsgd.record.model_file import read_model, unwrapped, write_model
from quorumsgd.record.summary import read_summary
from quorumsgd.registry import MODELS
from quorumsgd.registry.table import is_from_a_program
from quorumsgd.system.files import strict_json, write_text, writing

PREPROCESSING, STATE_DICT = "preprocessing.json", "model.pt"


def export(stored: StoredModel, out: Path, overrides: list[str]) -> str:
    """Return what was written, and how to load it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists. Choose a new folder for --out.")
    config = load_config(stored.folder / CONFIG)
    if stored.file is not None and not overrides and _is_exported_as_stored(config):
        notes = read_summary(stored.folder).get("preprocessing") if (stored.folder / SUMMARY).exists() else {}
        return _state_dict(read_model(stored.file, "model"), notes or {}, out)
    plan = stored.plan(overrides)
    model: Any = getattr(plan.learner.model, "_orig_mod", plan.learner.model)
    if not hasattr(model, "save_pretrained"):
        return _state_dict(model.state_dict(), plan.data.preprocessing(), out)
    if hasattr(model, "merge_and_unload") and config.start_from is not None:
        model = model.merge_and_unload()  # an adapter alone would be loaded onto other frozen weights
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        model.save_pretrained(out)
        if tokenizer := plan.data.notes.get("tokenizer"):
            _save_tokenizer(tokenizer, plan.data.notes.get("pad_token_id"), out)
        write_text(out / PREPROCESSING, strict_json(plan.data.preprocessing(), indent=1) + "\n")
    if not hasattr(model, "merge_and_unload"):
        return f"a Hugging Face folder, for {type(model).__name__}.from_pretrained"
    classes = plan.data.notes.get("classes")
    return "an adapter, for peft.PeftModel.from_pretrained" + (f" with num_labels={len(classes)}" if classes else "")


def _is_exported_as_stored(config: Config) -> bool:
    """Either the job cannot be built here, or its model is known to be a plain module. Then no data is needed."""
    if any(is_from_a_program(each.name) for each in (config.model, config.loss, config.data)):
        return True
    return ":" not in config.model.name and not MODELS.find(config.model.name, "model").traits.get("has_own_format")


def _save_tokenizer(name: str, pad_token_id: int | None, out: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token_id is None and pad_token_id is not None:
        tokenizer.pad_token_id = pad_token_id
    tokenizer.save_pretrained(out)


def _state_dict(state: dict[str, Any], preprocessing: dict[str, Any], out: Path) -> str:
    state = {unwrapped(name) if "_orig_mod." in name else name: value for name, value in state.items()}
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        write_model(state, out / MODEL)
        write_text(out / PREPROCESSING, strict_json(preprocessing, indent=1) + "\n")
        if all(isinstance(value, torch.Tensor) for value in state.values()):
            return f"a state_dict, for safetensors.torch.load_file('{out / MODEL}')"
        torch.save(state, out / STATE_DICT)
    return f"a state_dict with its extra state, for torch.load('{out / STATE_DICT}')"
