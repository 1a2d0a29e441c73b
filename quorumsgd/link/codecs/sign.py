from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.link.codecs import programs
from quorumsgd.link.codecs.base import rounding_to
from quorumsgd.link.codecs.blockwise import BLOCK
from quorumsgd.link.codecs.compiled import CompiledBlockwise, Passes
from quorumsgd.registry import CODECS


@CODECS.register("sign")
@dataclass(frozen=True, kw_only=True)
class Sign(CompiledBlockwise):
    """Sends each value's sign, and the mean magnitude of every 64 values: 25.6 times fewer bytes than float32."""

    bits = 1
    passes = Passes(programs.encode_signs, programs.decode_signs)

    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        is_positive = (blocks >= 0).view(len(blocks), 8, -1).to(torch.uint8)
        sums = blocks.abs()
        while sums.shape[1] > 1:  # torch's own order of summing depends on the hardware
            sums = torch.add(*sums.chunk(2, dim=1))
        return sums[:, 0] / BLOCK, (is_positive << _places(blocks)).sum(dim=1, dtype=torch.uint8)

    def levels(self, packed: Tensor) -> Tensor:
        return (packed[:, None] >> _places(packed) & 1).flatten(1).float().mul_(2).sub_(1)

    def nearest(self, scales: Tensor, levels: Tensor, blocks: Tensor) -> Tensor:
        """Each number must have its sign, and the mean magnitude must round to the scale."""
        sizes = blocks * levels  # negative where the sign is wrong
        least, most = rounding_to(scales)
        total = sizes.clamp(min=0).sum(dim=1, keepdim=True).clamp(BLOCK * least, BLOCK * most)
        return _onto_simplex(sizes, total) * levels


def _onto_simplex(rows: Tensor, total: Tensor) -> Tensor:
    """Return the nearest rows that have this sum and nothing negative: all numbers shift alike, and stop at 0."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    sums_of_largest = rows.sort(dim=1, descending=True).values.cumsum(dim=1)
    shift = ((sums_of_largest - total) / counts).amax(dim=1, keepdim=True)
    return (rows - shift).clamp(min=0)


def _places(like: Tensor) -> Tensor:
    """Bit i of a block's byte j stands for its number 8 i + j."""
    return torch.arange(8, dtype=torch.uint8, device=like.device)[:, None]
