"""A card for a run of release 0.1.0, which wrote none."""

from typing import Any

from quorumsgd.compute.calling import Sizes
from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.launch.stored_model import StoredModel
from quorumsgd.plan.chosen_plugin import choose
from quorumsgd.plan.loss import build_loss
from quorumsgd.plan.model_card import card_of, facts_of
from quorumsgd.record.layout import CARD, CONFIG, SUMMARY
from quorumsgd.record.model_card import ModelCard, Output
from quorumsgd.record.summary import read_summary
from quorumsgd.registry import LOSSES

OUTPUT_OF_TASK: dict[str, Output] = {
    "classification": "logits",
    "regression": "values",
    "binary logits": "binary logits",
    "binary probabilities": "binary probabilities",
}


def card_of_earlier_run(stored: StoredModel) -> ModelCard:
    """The summary says enough of a table or a folder of images. Any other data is loaded again."""
    folder = stored.folder
    notes = read_summary(folder).get("preprocessing", {}) if (folder / SUMMARY).exists() else {}
    try:
        return _from_notes(load_config(folder / CONFIG), notes) or card_of(stored.plan())
    except InputError as error:
        raise InputError(
            f"{folder} is of an earlier release and has no {CARD}, so the job has to be built again: {error}\n"
            "Or run `quorumsgd export` where the job's files are, and use the export."
        ) from error


def _from_notes(config: Config, notes: dict[str, Any]) -> ModelCard | None:
    shape = (len(notes["mean"]),) if "features" in notes else notes.get("shape")
    if shape is None or config.method.name in ("md_gan", "fegan"):
        return None
    output = OUTPUT_OF_TASK.get(build_loss(choose(LOSSES, config.loss, "loss", ())).task)
    if output is None:
        return None
    classes = len(notes["classes"]) if "classes" in notes else None
    has_one_output = output.startswith("binary") and ":" not in config.model.name
    sizes = Sizes(tuple(shape), 1 if has_one_output else classes or 1, takes_reals=True)
    return ModelCard(**facts_of(config), sizes=sizes, classes=classes, output=output, preprocessing=notes)
