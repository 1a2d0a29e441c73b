"""Writes a model as its ecosystem loads it."""

import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.data.texts.coder import load_tokenizer
from quorumsgd.errors import InputError
from quorumsgd.inference.earlier_runs import card_of_earlier_run
from quorumsgd.inference.loading import trained_network
from quorumsgd.launch.stored_model import StoredModel
from quorumsgd.plan.model_card import write_card
from quorumsgd.record.layout import CARD, CARD_FILES, CONFIG, MODEL, SUMMARY
from quorumsgd.record.model_card import OUTLINE, TOKENIZER, ModelCard, read_card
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
    with writing(out):
        if stored.file is None or overrides:
            return _from_the_job(stored, out, overrides)
        if (stored.folder / CARD).exists():
            return _from_the_card(stored, stored.file, out)
        if _is_exported_as_stored(load_config(stored.folder / CONFIG)):
            return _of_an_earlier_run(stored, stored.file, out)
        return _from_the_job(stored, out, overrides)


def _from_the_card(stored: StoredModel, file: Path, out: Path) -> str:
    """It needs no data."""
    card = read_card(stored.folder).model_copy(update={"site": None})
    is_built = card.has_own_format and not is_from_a_program(card.model)
    model = trained_network(stored, card) if is_built else read_model(file, "model")
    out.mkdir(parents=True, exist_ok=True)
    if (stored.folder / CARD_FILES).exists():
        shutil.copytree(stored.folder / CARD_FILES, out / CARD_FILES, ignore=shutil.ignore_patterns("__pycache__"))
    card.write(out)
    return _state_dict(model, card.preprocessing, out) if isinstance(model, dict) else _own_format(model, card, out)


def _from_the_job(stored: StoredModel, out: Path, overrides: list[str]) -> str:
    plan = stored.plan(overrides)
    model: Any = getattr(plan.learner.model, "_orig_mod", plan.learner.model)
    out.mkdir(parents=True, exist_ok=True)
    card = write_card(plan, out)
    if not hasattr(model, "save_pretrained"):
        return _state_dict(model.state_dict(), card.preprocessing, out)
    started_from_file = load_config(stored.folder / CONFIG).start_from is not None
    return _own_format(model, card.model_copy(update={"started_from_file": started_from_file}), out)


def _of_an_earlier_run(stored: StoredModel, file: Path, out: Path) -> str:
    state = read_model(file, "model")
    notes = read_summary(stored.folder).get("preprocessing") if (stored.folder / SUMMARY).exists() else {}
    out.mkdir(parents=True, exist_ok=True)
    with suppress(InputError):  # the weights serve without a card, and `load` says what it lacks
        card_of_earlier_run(stored).write(out)
    return _state_dict(state, notes or {}, out)


def _is_exported_as_stored(config: Config) -> bool:
    """Either the job cannot be built here, or its model is known to be a plain module. Then no data is needed."""
    if any(is_from_a_program(each.name) for each in (config.model, config.loss, config.data)):
        return True
    return ":" not in config.model.name and not MODELS.find(config.model.name, "model").traits.get("has_own_format")


def _own_format(model: Any, card: ModelCard, out: Path) -> str:
    notes = card.preprocessing
    if hasattr(model, "merge_and_unload") and card.started_from_file:
        model = model.merge_and_unload()  # an adapter alone would be loaded onto other frozen weights
    with warnings.catch_warnings(action="ignore"):  # peft says that it saves embeddings with added tokens
        model.save_pretrained(out)
    if "tokenizer" in notes:
        _save_tokenizer(out / TOKENIZER, notes.get("pad_token_id"), out)
    write_text(out / PREPROCESSING, strict_json(notes, indent=1) + "\n")
    card.model_copy(update={"is_in_own_format": True}).write(out)
    if not hasattr(model, "merge_and_unload"):
        return f"a Hugging Face folder, for {type(model).__name__}.from_pretrained"
    classes = notes.get("classes", ())
    head = f" on a base with num_labels={len(classes)}, whose whole config is in {out / OUTLINE}"
    return "an adapter, for peft.PeftModel.from_pretrained" + (head if classes else "")


def _save_tokenizer(source: Path, pad_token_id: int | None, out: Path) -> None:
    tokenizer = load_tokenizer(str(source))
    if pad_token_id is not None:  # the model's own, by which a classifier finds a text's end
        tokenizer.pad_token_id = pad_token_id
    tokenizer.save_pretrained(out)


def _state_dict(state: Mapping[str, Any], preprocessing: dict[str, Any], out: Path) -> str:
    state = {unwrapped(name) if "_orig_mod." in name else name: value for name, value in state.items()}
    write_model(state, out / MODEL)
    write_text(out / PREPROCESSING, strict_json(preprocessing, indent=1) + "\n")
    if all(isinstance(value, torch.Tensor) for value in state.values()):
        return f"a state_dict, for safetensors.torch.load_file('{out / MODEL}')"
    torch.save(state, out / STATE_DICT)
    return f"a state_dict with its extra state, for torch.load('{out / STATE_DICT}')"
