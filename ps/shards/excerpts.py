"""What an audit gets of a compressed row that lies on several shards.

A code can be checked only against the estimate that it applies to, which is as large as the model. So each shard
gives a secret sample of its blocks, and prefers those that weigh most: a lie that does harm must touch many blocks, or
make a few heavy.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.codecs.blockwise import BLOCK
from quorumsgd.messages import Tensors, prefixed, section

LEAST_SHARE = 1 / 32  # of the blocks. One that is c times as heavy as the average is c times as likely to be drawn
FEWEST_BLOCKS = 256  # of the whole model, so a small one is checked whole


def excerpt(row: Tensor, code: Tensors, estimate: Tensor, whole_length: int) -> dict[str, Tensor]:
    weights = torch.linalg.vector_norm(pad(row, (0, -len(row) % BLOCK)).view(-1, BLOCK), dim=1).cpu().double().square()
    share = max(LEAST_SHARE, FEWEST_BLOCKS * BLOCK / whole_length)
    times_the_average = (weights / weights.mean()).nan_to_num(torch.inf, torch.inf)  # all are drawn of a row of zeros
    chances = share * times_the_average.clamp(min=1)
    is_drawn = torch.from_numpy(np.random.default_rng().random(len(weights))) < chances
    blocks = is_drawn.nonzero().flatten()
    parts = {name: part.cpu().view(len(weights), -1)[blocks].flatten() for name, part in code.items()}
    return {"blocks": blocks, "estimate": estimate[_columns_of(blocks, estimate)].cpu(), **prefixed("code", parts)}


def gap_to_excerpts(codec: Codec, excerpts: Sequence[Tensors], stripes: Sequence[slice], honest: Tensor) -> Tensor:
    """It is zero outside the sample."""
    gap = torch.zeros_like(honest)
    for each, stripe in zip(excerpts, stripes, strict=True):
        if len(each["blocks"]):
            columns = _columns_of(each["blocks"], honest[stripe])
            estimate = each["estimate"].to(honest.device)
            gap[stripe][columns] = codec.gap(section("code", each), honest[stripe][columns], estimate)
    return gap


def _columns_of(blocks: Tensor, vector: Tensor) -> Tensor:
    columns = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()
    return columns[columns < len(vector)].to(vector.device)
