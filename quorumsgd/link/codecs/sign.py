from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.link.codecs.blockwise import Blockwise
from quorumsgd.registry import CODECS


@CODECS.register("sign")
@dataclass(frozen=True, kw_only=True)
class Sign(Blockwise):
    """Each number's sign, with the mean magnitude of each 64: 25.6 times fewer bytes than float32."""

    bits = 1

    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        is_positive = (blocks >= 0).view(len(blocks), 8, -1).to(torch.uint8)
        return blocks.abs().mean(dim=1), (is_positive << _places(blocks)).sum(dim=1, dtype=torch.uint8)

    def levels(self, packed: Tensor) -> Tensor:
        return (packed[:, None] >> _places(packed) & 1).flatten(1).float().mul_(2).sub_(1)


def _places(like: Tensor) -> Tensor:
    """Bit i of a block's byte j stands for its number 8 i + j."""
    return torch.arange(8, dtype=torch.uint8, device=like.device)[:, None]
