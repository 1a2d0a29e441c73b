"""Cuts a model's columns into blocks, to each of which a rule can be applied on its own."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from quorumsgd.aggregators.base import Context

MOST_BLOCKS = 8  # and two more for each run of embeddings; each block costs a fixed time, and two waits for a GPU


@dataclass(frozen=True)
class Block:
    columns: slice
    is_embedding: bool = False

    def alone(self, context: Context) -> Context:
        """Return the context of rows that hold this block and nothing else."""
        layers = {"": slice(0, self.columns.stop - self.columns.start)}
        return replace(context, layers=layers, shapes=None, embeddings=frozenset(layers if self.is_embedding else ()))


def blocks_of(context: Context, d: int) -> list[Block]:
    """A block is a matrix with the vectors that follow it, or a run of embeddings.

    In a deep model, neighbouring matrices share a block, but the first and the last have their own.
    """
    is_embedding_at: dict[int, bool] = {}  # by the first column of each tensor
    matrices = []
    for name, columns in (context.layers or {}).items():
        start, stop, _ = columns.indices(d)
        if start < stop:
            is_embedding_at[start] = name in context.embeddings
            if not is_embedding_at[start] and (context.shapes is None or len(context.shapes[name]) > 1):
                matrices.append(start)
    borders = [
        start for before, start in pairwise(is_embedding_at) if is_embedding_at[before] != is_embedding_at[start]
    ]
    cuts = sorted({0, *borders, *_thinned(matrices[1:]), d})
    return [Block(slice(start, stop), is_embedding_at.get(start, False)) for start, stop in pairwise(cuts)]


def _thinned(cuts: list[int]) -> list[int]:
    places = np.linspace(0, len(cuts) - 1, min(len(cuts), MOST_BLOCKS - 1))
    return [cuts[round(place)] for place in places]
