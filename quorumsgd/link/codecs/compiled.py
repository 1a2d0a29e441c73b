"""Runs the codecs' programs on a CPU. Plain torch does what they leave, with the same bits."""

from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels import compiler
from quorumsgd.aggregators.kernels.compiler import Program
from quorumsgd.aggregators.kernels.emitter import FRAME_SLOTS
from quorumsgd.link.codecs.blockwise import BLOCK, Blockwise


def suit_a_program(*vectors: Tensor) -> bool:
    return all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in vectors)


def run_program(program: Program, arguments: list[Tensor | int], *parameters: int) -> None:
    """It is compiled for its `parameters`, and gets a tensor as its address."""
    numbers = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    slots = np.array([0] * len(FRAME_SLOTS) + numbers, np.int64)
    compiler.compiled(compiler.host(), program, *parameters)(slots.ctypes.data)


class Passes(NamedTuple):
    encode: Program
    decode: Program


class CompiledBlockwise(Blockwise):
    """Each direction is one pass over the whole blocks."""

    passes: ClassVar[Passes]

    def encode_blocks(self, vector: Tensor, estimate: Tensor, scales: Tensor, packed: Tensor) -> None:
        done = self._compiled_pass(self.passes.encode, vector, estimate, scales, packed)
        super().encode_blocks(vector[done * BLOCK :], estimate[done * BLOCK :], scales[done:], packed[done:])

    def decode_blocks(self, scales: Tensor, packed: Tensor, estimate: Tensor, out: Tensor) -> None:
        done = self._compiled_pass(self.passes.decode, out, estimate, scales, packed)
        super().decode_blocks(scales[done:], packed[done:], estimate[done * BLOCK :], out[done * BLOCK :])

    def _compiled_pass(self, program: Program, vector: Tensor, estimate: Tensor, scales: Tensor, packed: Tensor) -> int:
        """Return how many blocks it has done."""
        if not suit_a_program(vector, estimate):
            return 0
        blocks = min(len(vector) // BLOCK, len(estimate) // BLOCK, len(scales))
        run_program(program, [blocks, vector, estimate, scales, packed], self.bits)
        return blocks
