from dataclasses import dataclass

import numpy as np
import torch

from quorumsgd.aggregators.base import Aggregate, Context, mean_of
from quorumsgd.aggregators.blocks import blocks_of
from quorumsgd.aggregators.rows import Rows
from quorumsgd.aggregators.scaled_caf import ScaledCaf
from quorumsgd.registry import RULES


@RULES.register("guarded")
@dataclass(frozen=True, kw_only=True)
class Guarded(ScaledCaf):
    """Applies `scaled_caf` to each block of the model, so that an attacker cannot put a whole update into one layer.

    A block is a weight matrix together with the vectors that follow it, such as its bias. A deep model is cut into 8
    blocks, and its first and last matrices each get a block of their own. Each embedding is a block of its own too, and
    is not clamped, so that the model still learns a user or a token that only one worker has.

    If an update is not that of one whole model, as with a GAN or with flat vectors, it is a single block. The weight
    that the rule reports for an update is the mean over the blocks.

    Cost: that of `scaled_caf`, and under a millisecond for each block.
    Source: this project.
    """

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        if f == 0:
            return mean_of(rows, np.arange(len(rows)))
        vectors, weights = [], []
        for block in blocks_of(context, rows.whole_d):
            part = rows.within(block.columns)
            weights.append(self.filtered_weights(part, f))
            vector = part.weighted_sum(weights[-1]) if block.is_embedding else self.clamped(part, weights[-1], f)
            if part is rows or _has_columns_here(context, block.columns):
                vectors.append(vector)
        return Aggregate(torch.cat(vectors) if len(vectors) > 1 else vectors[0], np.mean(weights, axis=0))


def _has_columns_here(context: Context, columns: slice) -> bool:
    here = columns if context.slices is None else context.slices.within(columns)[0]
    return bool(here.start < here.stop)
