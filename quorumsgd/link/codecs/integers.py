"""Rounding each block to whole multiples of its scale."""

import torch
from torch import Tensor

from quorumsgd.link.codecs import programs
from quorumsgd.link.codecs.base import bfloat16_neighbours
from quorumsgd.link.codecs.blockwise import BLOCK
from quorumsgd.link.codecs.compiled import CompiledBlockwise, Passes
from quorumsgd.link.codecs.programs import LEAST_SCALE


class Integers(CompiledBlockwise):
    """A level is stored with 2 ** (bits - 1) added. With 4 bits, a byte holds one number from each half of a block."""

    passes = Passes(programs.encode_integers, programs.decode_integers)

    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        zero = 1 << self.bits - 1
        exact = (blocks.abs().amax(dim=1).nan_to_num(torch.inf, torch.inf) * (1 / (zero - 1))).clamp(min=LEAST_SCALE)
        scales = ((exact.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)  # up, so that all levels fit
        stored = (blocks * scales.reciprocal()[:, None]).round_().nan_to_num_(0).add_(zero).to(torch.uint8)
        return scales, stored if self.bits == 8 else stored[:, : BLOCK // 2] | stored[:, BLOCK // 2 :] << 4

    def levels(self, packed: Tensor) -> Tensor:
        stored = packed if self.bits == 8 else torch.cat([packed & 15, packed >> 4], dim=1)
        return stored.float().sub_(1 << self.bits - 1)

    def nearest(self, scales: Tensor, levels: Tensor, blocks: Tensor) -> Tensor:
        """Each number must round to its level, and one must be so large that the next smaller scale would not do."""
        top, step = (1 << self.bits - 1) - 1, scales.double()
        within = blocks.clamp((levels - 0.5).clamp(min=-top) * step, (levels + 0.5).clamp(max=top) * step)

        least_peak = (top * bfloat16_neighbours(scales)[0]).where(step > LEAST_SCALE, 0)
        raised = within.abs().maximum(least_peak).copysign(within)
        extra_cost = (raised - blocks).square() - (within - blocks).square()
        can_be_peak = (levels.abs() + 0.5) * step >= least_peak
        peak = extra_cost.where(can_be_peak, torch.inf).argmin(dim=1, keepdim=True)
        nearest = within.scatter(1, peak, raised.gather(1, peak))

        is_possible = can_be_peak.any(dim=1, keepdim=True) & (step >= LEAST_SCALE)
        return nearest.where(is_possible & (levels >= -top), torch.nan)
