"""`quorumsgd.load`: builds a model from its card, and gives it the stored weights."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from quorumsgd.compute.copies import deep_copy
from quorumsgd.config.plugin import Plugin, read_plugin
from quorumsgd.data.samples import ArraySamples, Data
from quorumsgd.errors import InputError
from quorumsgd.inference.earlier_runs import card_of_earlier_run
from quorumsgd.inference.trained_model import TrainedModel
from quorumsgd.launch.stored_model import StoredModel, find_model
from quorumsgd.models.gan import Gan, as_gan
from quorumsgd.models.hugging_face_files import from_export, from_outline, untie_as_stored
from quorumsgd.plan.chosen_plugin import choose
from quorumsgd.plan.model import new_model
from quorumsgd.record.layout import CARD
from quorumsgd.record.model_card import CODE, OUTLINE, ModelCard, read_card
from quorumsgd.record.model_code import importing
from quorumsgd.record.model_file import load_model, read_model
from quorumsgd.registry import MODELS
from quorumsgd.registry.entry import Given
from quorumsgd.streams import derive_seed, user_stream


def load(path: str | os.PathLike[str], *, best: bool = False, model: Any = None) -> TrainedModel:
    """Load the model that a run has trained, together with its preprocessing.

    If the model is your own, loading runs its Python files from the folder. So load only folders that you trust.

    Args:
        path: A run's folder, a site's copy of the model, an export, or a `.safetensors` file in one of these.
        best: Whether to load the model that `keep_best` has kept, instead of the final one.
        model: What builds the network in place of the run's own code: a function, a class, or a name such as
            `"file.py:Net"`. If you pass a built module, the weights are loaded into it. You need this argument if the
            run's model was an object in another program.

    Returns:
        A `TrainedModel` on the CPU, in eval mode.

    Example:
        model = quorumsgd.load("runs/job")
        predictions = model.predict("new.csv")
    """
    stored = find_model(Path(path).expanduser(), best, None)
    stored.report_how_the_run_ended()
    card = card_of_stored(stored)
    return TrainedModel(trained_network(stored, card, model), card, stored.folder).eval()


def card_of_stored(stored: StoredModel) -> ModelCard:
    return read_card(stored.folder) if (stored.folder / CARD).exists() else card_of_earlier_run(stored)


def trained_network(stored: StoredModel, card: ModelCard, given: Any = None) -> nn.Module:
    if stored.file is None:
        raise InputError(f"export that checkpoint first: quorumsgd export {stored.folder} --step N --out DIR")
    build = partial(_network, card, stored.folder, given)
    with user_stream(derive_seed(card.seed, "model")):
        if card.is_in_own_format:
            return from_export(stored.folder, build)
        network = build()
        network = as_gan(network) if card.output == "gan" and not isinstance(network, Gan) else network
    if (stored.folder / OUTLINE).is_dir():
        untie_as_stored(network, read_model(stored.file, "model"))
    load_model(network, stored.file, "model")
    return network


def _network(card: ModelCard, folder: Path, given: Any) -> nn.Module:
    if isinstance(given, nn.Module):
        return given
    if given is not None:
        return _built(read_plugin(given, "model"), card)
    if (folder / OUTLINE).is_dir():
        return from_outline(folder / OUTLINE, card.options, has_base_weights=card.is_in_own_format)
    found = nullcontext(card.model)
    try:
        with found if card.code_from is None else importing(card.model, Path(card.code_from), folder / CODE) as name:
            return _built(Plugin(name), card)
    except InputError as error:
        if ":" not in card.model:
            raise
        problem = str(error).removesuffix(" Mend the path.").removesuffix(" Pass it again there, or set model.")
        raise InputError(
            f"the network of {folder} cannot be built here: {problem}\n"
            "Name what builds it, with --model file.py:Net, or in Python with load(..., model=Net)."
        ) from error


def _built(plugin: Plugin, card: ModelCard) -> nn.Module:
    """It gets those of the run's options that it takes."""
    entry = MODELS.find(plugin.name, "model")
    options = {name: value for name, value in card.options.items() if entry.option(name)} | dict(plugin.options)
    chosen = choose(MODELS, Plugin(plugin.name, options), "model", ())
    if "without_weights" in entry.traits:
        chosen = replace(chosen, entry=replace(entry, factory=entry.traits["without_weights"]))
    blank = ArraySamples(np.zeros((1, *(card.sizes.input_shape or ())), np.float32), np.zeros(1, np.int64))
    data = Data(None, blank, card.classes, notes=card.preprocessing, is_causal=card.is_causal)
    network = new_model(chosen, card.sizes, data)
    return deep_copy(network) if isinstance(entry.factory, Given) else network  # the user's object stays as it is
