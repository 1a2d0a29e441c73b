"""Has a job follow its Hugging Face model's own facts. They are read before the data, which depends on them."""

from typing import Any

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.samples import Data
from quorumsgd.data.texts.labels import name_of
from quorumsgd.errors import InputError, shown
from quorumsgd.models.pretrained import facts_of_model, is_from_transformers
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.record.migrations import ignores_the_pretrained_facts
from quorumsgd.streams import user_stream

BUILD_IT_FIRST = "Give the function that builds the model no parameter `classes`, `input_shape` or `data_set`."


def pretrained_facts(config: Config, model: ChosenPlugin, data: ChosenPlugin) -> Pretrained | None:
    entry = model.entry
    if ignores_the_pretrained_facts(config):
        return None
    if "facts" in entry.traits:
        facts: Pretrained = entry.traits["facts"](model.arguments)
        return facts
    if entry.built_in or entry.wanted(model.arguments) or "pretrained_facts" not in data.entry.parameters:
        return None
    with user_stream(0):
        return facts_of_model(model())


def with_auxiliary_loss(given: Config, config: Resolved, facts: Pretrained | None) -> Resolved:
    """Only the model's own loss has that term, and transformers trains with it."""
    if facts is None or not facts.has_auxiliary_loss or "loss" in given.model_fields_set:
        return config
    return config.model_copy(update={"loss": Plugin("model")})


def check_facts_were_followed(config: Config, model: Any, data: Data) -> None:
    """For a model that could be built only after the data was read."""
    if data.pretrained is not None or ignores_the_pretrained_facts(config) or not is_from_transformers(model):
        return
    own = [name_of(str(name)) for _, name in sorted((model.config.id2label or {}).items())]
    names = [name_of(str(name)) for name in data.notes.get("classes") or ()]
    if set(own) == set(names) and own != names:
        fix = BUILD_IT_FIRST if "tokenizer" in data.notes else "Reorder its last layer's outputs and its id2label."
        raise InputError(
            f"model {config.model.name} has the classes {shown(own)}, and the data has them as {shown(names)}.\n{fix}"
        )
    padding, own_padding = data.notes.get("pad_token_id"), getattr(model.config, "pad_token_id", None)
    if None not in (padding, own_padding) and padding != own_padding:
        raise InputError(
            f"model {config.model.name} pads with token {own_padding}, and the tokenizer with {padding}.\n"
            f"{BUILD_IT_FIRST}"
        )
