"""What a model's outputs say: classes with their probabilities, numbers, or the next token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from quorumsgd.compute.scoring import Binary
from quorumsgd.data.table_values import Flags
from quorumsgd.record.model_card import ModelCard

PREDICTION, PROBABILITY = "prediction", "probability"


class Predictions(NamedTuple):
    """Of some samples, which lie along the first axis."""

    values: NDArray[Any]
    probabilities: NDArray[Any] | None = None
    classes: Sequence[Any] = ()  # of the probabilities, where each sample has one
    perplexity: NDArray[Any] | None = None

    def without(self, is_void: Flags) -> "Predictions":
        """Leave these samples' places empty."""
        if not is_void.any():
            return self
        are_numbers = self.probabilities is None
        values = self.values.copy() if are_numbers else self.values.astype(object)
        values[is_void] = np.nan if are_numbers else None
        if self.probabilities is not None:
            self.probabilities[is_void] = np.nan
        return self._replace(values=values)

    def columns(self) -> dict[str, NDArray[Any]]:
        columns = _numbered(PREDICTION, self.values)
        if self.probabilities is not None and self.classes:
            names = (f"{PROBABILITY}_{name}" for name in self.classes)
            columns |= dict(zip(names, self.probabilities.T, strict=True))
        elif self.probabilities is not None and self.probabilities.shape == self.values.shape:
            columns |= _numbered(PROBABILITY, self.probabilities)
        return columns if self.perplexity is None else columns | {"perplexity": self.perplexity}


def predictions(card: ModelCard, outputs: Tensor) -> Predictions:
    if card.output in ("logits", "probabilities"):
        return _one_class(card, outputs)
    outputs = outputs.flatten() if outputs.numel() == len(outputs) else outputs
    if card.output != "values":
        return _binary(card, outputs)
    notes = card.preprocessing
    if "target_mean" in notes:
        outputs = outputs.double() * notes["target_std"] + notes["target_mean"]
    return Predictions(outputs.numpy())


def next_token(logits: Tensor, tokens: Tensor, tokenizer: Any) -> Predictions:
    """Of one text. It has no perplexity if it is a single token."""
    probability, token = logits[:, -1].softmax(dim=-1).max(dim=-1)
    perplexity = functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).exp()[None]
    return Predictions(np.array([tokenizer.decode(token)], object), probability.numpy(), (), perplexity.numpy())


def class_names(card: ModelCard, count: int) -> NDArray[Any]:
    """A model may have more outputs than the data has classes."""
    names = [*card.class_names, *range(len(card.class_names), count)]
    return np.array(names, np.int64 if all(isinstance(name, int) for name in names) else object)


def _one_class(card: ModelCard, outputs: Tensor) -> Predictions:
    scores = outputs if card.classes_last else outputs.movedim(1, -1)
    names = class_names(card, scores.shape[-1])
    probabilities = scores if card.output == "probabilities" else scores.softmax(dim=-1)
    classes = names.tolist() if scores.ndim == 2 else ()
    return Predictions(names[scores.argmax(dim=-1).numpy()], probabilities.numpy(), classes)


def _binary(card: ModelCard, outputs: Tensor) -> Predictions:
    scoring = Binary(takes_logits=card.output == "binary logits")
    aligned = scoring.aligned(outputs, outputs)
    is_positive, chances = scoring.predicted(aligned).numpy(), aligned.scores.numpy()
    if outputs.ndim > 1:
        return Predictions(is_positive, chances)
    names = class_names(card, 2)
    return Predictions(names[is_positive], np.stack([1 - chances, chances], axis=1), names.tolist())


def _numbered(name: str, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
    if array.ndim == 1:
        return {name: array}
    return {f"{name}_{place}": column for place, column in enumerate(array.reshape(len(array), -1).T)}
