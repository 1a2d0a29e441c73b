"""What a model's outputs say: classes with their probabilities, numbers, tags, the next token or a reply."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from quorumsgd.compute.scoring import Binary
from quorumsgd.data.table_values import Flags
from quorumsgd.errors import InputError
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
        are_numbers = self.probabilities is None and self.values.dtype != object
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


def word_tags(card: ModelCard, logits: Tensor, word_places: Sequence[Sequence[int]]) -> Predictions:
    """Each text's tags, with a blank between two."""
    tags = class_names(card, logits.shape[-1])[logits.argmax(dim=-1).numpy()]
    joined = [" ".join(map(str, own[list(places)])) for own, places in zip(tags, word_places, strict=True)]
    return Predictions(np.array(joined, object))


def replies(card: ModelCard, network: Any, inputs: Mapping[str, Tensor], tokenizer: Any) -> Predictions:
    """Take the likeliest token each time, up to an end token or the length of the training samples."""
    if not hasattr(network, "generate"):
        raise InputError("this model has no `generate` to write replies with. In Python, call it yourself.")
    own_ends = np.atleast_1d(network.generation_config.eos_token_id).tolist()
    ends = [token for token in (*own_ends, tokenizer.eos_token_id) if token is not None]
    prompt_length = inputs["input_ids"].shape[1] if card.is_causal else 0
    limits = {"max_new_tokens": card.preprocessing["length"] - max(prompt_length, 1), "max_length": None}
    special = {"eos_token_id": ends or None, "pad_token_id": card.preprocessing["pad_token_id"]}
    written = network.generate(**inputs, **limits, **special, do_sample=False, use_cache=True)
    rows = written[:, max(prompt_length, 1) :].tolist()  # a decoder begins with a token of its own
    cut = [list(takewhile(lambda token: token not in ends, row)) for row in rows]
    return Predictions(np.array(tokenizer.batch_decode(cut, skip_special_tokens=True), object))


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
