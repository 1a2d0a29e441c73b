"""Codecs that send a few bits for each number, and a bfloat16 scale for each block of numbers."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from quorumsgd.hardware.devices import move
from quorumsgd.link.codecs.base import Codec, Layout
from quorumsgd.messages import Tensors
from quorumsgd.traits import Trait, Traits

BLOCK = 64
BLOCKS_IN_CACHE = 1024  # that a CPU takes through all steps before the next; a GPU takes more, for fewer launches


class Blockwise(Codec):
    bits: ClassVar[int]

    @property
    def traits(self) -> Traits:
        return super().traits.changed(offers=(Trait.COLUMNS,))

    @abstractmethod
    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return a scale and a row of bytes for each row of float32."""

    @abstractmethod
    def levels(self, packed: Tensor) -> Tensor:
        """Return the small whole numbers that each row of bytes stands for."""

    @abstractmethod
    def nearest(self, scales: Tensor, levels: Tensor, blocks: Tensor) -> Tensor:
        """Return, for each row of float64, the nearest one with this scale and these levels, or NaN if none has them.

        The rows may be shorter than a block, whose rest is then zeros.
        """

    def layout(self, length: int) -> Layout:
        blocks = -(-length // BLOCK)
        return {"scales": (blocks, torch.bfloat16), "levels": (blocks * BLOCK * self.bits // 8, torch.uint8)}

    def encode(self, vector: Tensor, estimate: Tensor) -> dict[str, Tensor]:
        code = {name: vector.new_empty(count, dtype=dtype) for name, (count, dtype) in self.layout(len(vector)).items()}
        self.encode_blocks(vector, estimate, code["scales"], code["levels"].view(len(code["scales"]), -1))
        return code

    def decode(self, code: Tensors, estimate: Tensor, out: Tensor) -> Tensor:
        scales, packed = (move(code[name], estimate.device).contiguous() for name in ("scales", "levels"))
        self.decode_blocks(scales, packed.view(len(scales), -1), estimate, out)
        return out

    def shortest_change(self, code: Tensors, difference: Tensor) -> Tensor:
        own = self.encode(difference, torch.zeros_like(difference))
        scales, packed = code["scales"], code["levels"].view(len(code["scales"]), -1)
        differs = (packed != own["levels"].view_as(packed)).any(dim=1)
        differs |= scales.view(torch.int16) != own["scales"].view(torch.int16)
        change = pad(torch.zeros_like(difference), (0, -len(difference) % BLOCK)).view(-1, BLOCK)

        whole, rest = divmod(len(difference), BLOCK)
        rows = difference[: whole * BLOCK].view(whole, BLOCK)
        for which in differs[:whole].nonzero().flatten().split(_blocks_at_once(scales)):
            change[which] = self._change_of_blocks(scales[which], packed[which], rows[which])
        if rest and differs[whole]:
            change[whole:, :rest] = self._change_of_blocks(scales[whole:], packed[whole:], difference[None, -rest:])
        return change.view(-1)[: len(difference)]

    def _change_of_blocks(self, scales: Tensor, packed: Tensor, blocks: Tensor) -> Tensor:
        width, levels = blocks.shape[1], self.levels(packed).double()
        change = self.nearest(scales[:, None], levels[:, :width], blocks.double()) - blocks
        level_of_zero = self.levels(self.quantize(blocks.new_zeros(1, BLOCK, dtype=torch.float32))[1])[0, 0]
        is_possible = scales.isfinite() & ~scales.signbit() & (levels[:, width:] == level_of_zero).all(dim=1)
        return change.where(is_possible[:, None], torch.inf).to(blocks.dtype)

    def encode_blocks(self, vector: Tensor, estimate: Tensor, scales: Tensor, packed: Tensor) -> None:
        for blocks, numbers in _runs(scales):
            difference = (vector[numbers] - estimate[numbers]).float()
            scales[blocks], packed[blocks] = self.quantize(
                pad(difference, (0, -len(difference) % BLOCK)).view(-1, BLOCK)
            )

    def decode_blocks(self, scales: Tensor, packed: Tensor, estimate: Tensor, out: Tensor) -> None:
        for blocks, numbers in _runs(scales):
            change = self.levels(packed[blocks]).float().mul_(scales[blocks, None].float()).view(-1)
            torch.add(estimate[numbers], change[: len(out[numbers])], out=out[numbers])


def _blocks_at_once(scales: Tensor) -> int:
    return BLOCKS_IN_CACHE * (1 if scales.is_cpu else 256)


def _runs(scales: Tensor) -> Iterator[tuple[slice, slice]]:
    count = _blocks_at_once(scales)
    for first in range(0, len(scales), count):
        yield slice(first, first + count), slice(first * BLOCK, (first + count) * BLOCK)
