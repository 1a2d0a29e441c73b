"""Tokens as batches. A batch is padded to its longest sample."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.data.samples import IGNORED, ArraySamples, Batch, Divisible, Indices, Labelled
from quorumsgd.data.texts.corpus import Runs


class Blocks(ArraySamples):
    """Runs of tokens. Each position's target is the next token, and the last has none."""

    def __init__(self, blocks: NDArray[np.int32]) -> None:
        super().__init__(blocks, blocks[:, -1])

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        tokens = self.stored(indices).long()
        return Batch(tokens, torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED))

    @property
    def labels(self) -> None:
        return None


class Documents(Labelled):
    """Each has one class."""

    def __init__(self, tokens: Runs, targets: NDArray[Any], padding: int) -> None:
        super().__init__(targets)
        self._tokens, self._padding, self._rows = tokens, padding, np.arange(len(targets))

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen._rows = self._rows[rows]
        return chosen

    def stored(self, indices: Indices) -> Tensor:
        return torch.from_numpy(self._tokens.padded(self._rows[indices], self._padding))

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        inputs = with_mask(self._tokens, self._rows[indices], self._padding)
        return Batch(inputs, torch.from_numpy(self.targets[indices]))

    def content(self) -> Iterator[NDArray[Any]]:
        yield from (self.targets, self._rows, *self._tokens)


class TokenTargets(Divisible):
    """Each has many targets: a reply's tokens, or the tags of its words."""

    def __init__(self, tokens: Runs, answers: Runs, padding: int | None, classes: Indices | None = None) -> None:
        """Without `padding` the inputs are one tensor, which suits any causal model. `classes` renumber the answers."""
        self._tokens, self._answers, self._padding, self._classes = tokens, answers, padding, classes
        self._rows = np.arange(len(tokens.starts) - 1)

    def __len__(self) -> int:
        return len(self._rows)

    def some(self, rows: Indices) -> Self:
        chosen = super().some(rows)
        chosen._rows = self._rows[rows]
        return chosen

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        rows = self._rows[indices]
        targets = self._answers.padded(rows, IGNORED)
        if self._classes is not None:
            targets = np.where(targets == IGNORED, IGNORED, self._classes[targets.clip(0)])
        inputs = with_mask(self._tokens, rows, self._padding or 0)
        return Batch(inputs["input_ids"] if self._padding is None else inputs, torch.from_numpy(targets))

    @property
    def labels(self) -> None:
        return None

    def content(self) -> Iterator[NDArray[Any]]:
        yield from (self._rows, *self._tokens, *self._answers)
        if self._classes is not None:
            yield self._classes


def with_mask(tokens: Runs, rows: Indices, padding: int) -> dict[str, Tensor]:
    padded = torch.from_numpy(tokens.padded(rows, padding))
    is_real = torch.arange(padded.shape[1]) < torch.from_numpy(tokens.lengths(rows))[:, None]
    return {"input_ids": padded, "attention_mask": is_real.long()}
