"""`model.json`: all that it takes to build a trained model and to feed it, with neither the data nor the config."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from quorumsgd.compute.calling import Sizes
from quorumsgd.errors import check_format, reading
from quorumsgd.record.layout import CARD, CARD_FILES
from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
CODE, OUTLINE, TOKENIZER = (f"{CARD_FILES}/{name}" for name in ("code", "hugging-face", "tokenizer"))
Output = Literal[
    "logits", "probabilities", "binary logits", "binary probabilities", "values", "next token", "reply", "tags", "gan"
]


class ModelCard(BaseModel, frozen=True):
    format: int = FORMAT
    model: str
    options: dict[str, Any]
    seed: int  # a model may draw what it does not save
    sizes: Sizes
    classes: int | None
    output: Output
    classes_last: bool = False  # on the outputs' axes; otherwise they are on axis 1
    is_causal: bool = False  # as in `Data`
    spreads: bool = True  # as in `Calling`
    has_one_shape: bool = True  # whether every sample must have the shape in `sizes`
    preprocessing: dict[str, Any]
    reading: dict[str, Any]  # the data's options that say how a file is read
    batch: int
    code_from: str | None = None  # the folder from which the model's Python files were copied
    has_own_format: bool = False  # whether it has `save_pretrained`
    is_in_own_format: bool = False  # as in an export of such a model
    started_from_file: bool = False  # then its frozen weights are not the hub's
    site: int | None = None  # whose copy this is

    @property
    def class_names(self) -> list[Any]:
        """As the user's files spell them."""
        spellings = self.preprocessing.get("spellings", {})
        return [spellings.get(name, name) for name in self.preprocessing.get("classes") or ()]

    def write(self, folder: Path) -> None:
        write_text(folder / CARD, strict_json(self.model_dump(), indent=1) + "\n")


def read_card(folder: Path) -> ModelCard:
    with reading(folder / CARD, "Copy the folder again, or resume the run, which writes it anew."):
        content = json.loads((folder / CARD).read_bytes())
        check_format(folder / CARD, content["format"], FORMAT)
        return ModelCard.model_validate(content)
