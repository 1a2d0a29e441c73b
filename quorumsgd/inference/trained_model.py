"""A trained network together with its preprocessing."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from quorumsgd.compute.calling import Calling, predictions_of
from quorumsgd.compute.learner import Learner
from quorumsgd.data.samples import Batch
from quorumsgd.data.texts.coder import load_tokenizer
from quorumsgd.errors import InputError, cause, shown
from quorumsgd.inference.arrays import array_parts
from quorumsgd.inference.images import image_parts
from quorumsgd.inference.parts import MissingCells, Part, Reading
from quorumsgd.inference.predictions import Predictions, class_names, next_token, predictions, replies, word_tags
from quorumsgd.inference.tables import table_parts
from quorumsgd.inference.texts import text_parts
from quorumsgd.record.model_card import TOKENIZER, ModelCard

log = logging.getLogger("quorumsgd")

INNER = "network."


class TrainedModel(nn.Module):
    """What `load` returns: a torch module that wraps the trained network, and adds the training's preprocessing.

    You call, save and train it like the network itself, and it has the network's attributes. Calling it does no
    preprocessing. `predict` and `predict_proba` take raw samples, in the form that the training data had.

    Attributes:
        network: The bare `torch.nn.Module`.
        card: What the run has recorded in `model.json` about the model's inputs, outputs and preprocessing.
    """

    def __init__(self, network: nn.Module, card: ModelCard, folder: Path) -> None:
        super().__init__()
        self.network, self.card, self._folder = network, card, folder
        nn.Module.register_state_dict_post_hook(self, _drop_inner_prefix)
        nn.Module.register_load_state_dict_pre_hook(self, _add_inner_prefix)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return self.network(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "network" or name.startswith("__"):
                raise
            return getattr(self.network, name)

    @property
    def classes(self) -> list[Any] | None:
        """The classes in the order of the columns of `predict_proba`, or `None` if a sample has no single class."""
        card = self.card
        is_binary = card.output.startswith("binary")
        if card.output in ("logits", "probabilities") or is_binary and card.sizes.outputs <= 2 and card.classes:
            return list(self._as_typed(class_names(card, 2 if is_binary else card.classes or 0)).tolist())
        return None

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of a model that was trained on text. For any other model it is `None`."""
        kept = self._folder / TOKENIZER
        name = self.card.preprocessing.get("tokenizer")
        return name and load_tokenizer(str(kept) if kept.is_dir() else name)

    def predict(
        self,
        samples: Any,
        *,
        missing: MissingCells | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> NDArray[Any]:
        """Preprocess the samples as in training, and predict for each.

        Args:
            samples: The path of a file or, depending on [the model](using-the-model.md), a DataFrame, dicts, images,
                texts or an array.
            missing: What to do with a table's row that has an empty cell. `"refuse"` raises an error, `"skip"`
                predicts `None` or NaN, and `"mean"` fills the cell in. The default is what training did.
            decimal: A table's decimal mark, `"."` or `","`, for a table whose numbers could be read either way.
            encoding: The encoding of a text file, such as `"cp1251"`. By default a file that is not in Unicode is read
                in the training data's encoding, or else in a detected one.

        Returns:
            A numpy array with each sample's predicted class, number or text, in the order of the samples.
        """
        batches = self.batches(samples, Reading(missing, decimal, encoding=encoding))
        return self._as_typed(np.concatenate([each.values for _, each in batches]))

    def predict_proba(
        self,
        samples: Any,
        *,
        missing: MissingCells | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> NDArray[Any]:
        """Preprocess the samples as in training, and give each class's probability for each.

        Args:
            samples: The samples, in any form that `predict` takes.
            missing: What to do with a table's row that has an empty cell, as in `predict`.
            decimal: A table's decimal mark, as in `predict`.
            encoding: The encoding of a text file, as in `predict`.

        Returns:
            A numpy array with a row for each sample, and a column for each of `classes`.

        Raises:
            QuorumError: The model predicts numbers or text, so it has no probabilities.
        """
        if self.card.output in ("values", "reply", "tags"):
            what = "numbers, not classes" if self.card.output == "values" else "text, not one class"
            raise InputError(f"this model predicts {what}, so it has no probabilities. Call predict.")
        batches = self.batches(samples, Reading(missing, decimal, encoding=encoding))
        return np.concatenate([each.probabilities for _, each in batches if each.probabilities is not None])

    def batches(self, samples: Any, reading: Reading) -> Iterator[tuple[Part, Predictions]]:
        """Predict for a batch at a time, so that a file may be larger than the memory."""
        device = next(self.parameters()).device
        learner = Learner(self.network, nn.Identity(), device=device, calling=Calling(self.card.spreads))
        done = overflowed = 0
        with _evaluating(self.network), _in_the_words_of_predict():
            for part in self._parts(samples, reading):
                if self.card.output == "reply":
                    done += part.size
                    yield part, replies(self.card, self.network, learner.on_device(part.inputs), self.tokenizer)
                    continue
                outputs = _outputs(learner, part)
                is_void = outputs.reshape(part.size, -1).isnan().any(dim=1).numpy()
                done, overflowed = done + part.size, overflowed + int(is_void.sum())
                is_void = is_void if part.is_skipped is None else is_void | part.is_skipped
                if self.card.output == "next token":
                    yield part, next_token(outputs, part.inputs, self.tokenizer).without(is_void)
                elif self.card.output == "tags":
                    yield part, word_tags(self.card, outputs, part.word_places).without(is_void)
                else:
                    yield part, predictions(self.card, outputs).without(is_void)
        if not done:
            raise InputError("there are no samples to predict for. Add some.")
        if overflowed:
            log.warning(f"the model gives NaN for {overflowed:,} samples, so they get no prediction.")

    def _as_typed(self, names: NDArray[Any]) -> NDArray[Any]:
        """Pandas reads a table's labels True and False as such, so predictions must equal those."""
        if self.card.preprocessing.get("classes") != ["false", "true"] or "features" not in self.card.preprocessing:
            return names
        return np.array([name and name.lower() == "true" for name in names])

    def _parts(self, samples: Any, reading: Reading) -> Iterator[Part]:
        card, notes = self.card, self.card.preprocessing
        if card.output == "gan":
            raise InputError("this model is a GAN, which predicts nothing. In Python, call its generate(count).")
        if reading.missing not in (None, "refuse", "skip", "mean"):
            raise InputError(f"missing cannot be {shown(reading.missing)}. Choose from: refuse, skip, mean.")
        if reading.decimal not in (None, ".", ","):
            raise InputError(f"decimal cannot be {shown(reading.decimal)}. Set it to '.' or ','.")
        if "features" in notes:
            return table_parts(card, samples, reading)
        if "tokenizer" in notes:
            return text_parts(card, self.tokenizer, samples, reading)
        if reading.keep:
            raise InputError("--keep copies a column, and this model's samples have none. Leave it out.")
        return image_parts(card, samples) if "divide_by" in notes else array_parts(card, samples)


def _outputs(learner: Learner, part: Part) -> Tensor:
    try:
        with torch.no_grad():
            outputs = predictions_of(learner.forward(Batch(part.inputs, None))[0])
    except Exception as error:
        raise InputError(f"the model fails on these samples with {cause(error)}") from error
    if isinstance(outputs, Tensor) and part.size == 1 and outputs.shape[:1] != (1,):
        outputs = outputs[None]  # of a model that ends in squeeze()
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (part.size,):
        raise InputError("the model returns no tensor with a row for each sample. In Python, call it yourself.")
    return outputs.to("cpu", torch.promote_types(outputs.dtype, torch.float32))


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _in_the_words_of_predict() -> Iterator[None]:
    """The readers are the training's, whose messages name keys of the config."""
    try:
        yield
    except InputError as error:
        text = re.sub(r", or add the column to data\..*", ".", str(error).removeprefix("data: "))
        raise InputError(text.replace("data.decimal", "--decimal")) from error.__cause__


def _drop_inner_prefix(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix + INNER)]:
        state[prefix + name.removeprefix(prefix + INNER)] = state.pop(name)


def _add_inner_prefix(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    inner = {name: state.pop(name) for name in list(state) if name.startswith(prefix)}
    state.update({prefix + INNER + name.removeprefix(prefix): value for name, value in inner.items()})
