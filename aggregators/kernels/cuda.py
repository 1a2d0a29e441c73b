"""The kernels on CUDA: lays out the arguments of the Triton programs, and launches them.

A program comes in a few forms, among which n and the data choose. Its first launch compiles all of them, so a lost
worker or an overflow never makes a later round wait for the compiler.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from quorumsgd.aggregators.kernels import triton_mix, triton_sort, triton_sums
from quorumsgd.aggregators.kernels.network import partners
from quorumsgd.aggregators.kernels.plain import Flag, Floats, Indices, Kernels, mirrored

THREADS = 128  # in a program; unless it mixes, each takes one column at a time
WIRES = (16, 32, 64)  # of the networks; a thread holds a whole column in registers, so beyond these torch sorts
ROW_GROUP = 8  # rows whose sums a thread keeps
LARGEST_TRIANGLE = {tl.float32: 16, tl.float64: 8}  # rows for which a thread has the registers to sum every pair
BLOCK_SIDE = {tl.float32: 8, tl.float64: 6}  # more rows than that are paired in square blocks
MIX_GROUP = 8  # outputs that one program of a dense mix writes
ENOUGH_PROGRAMS = 512  # to occupy a large GPU
MOST_STEPS = 128  # terms in a thread's sum, which may be a float32

Form = dict[str, Any]  # some of a program's constants
SORT_FORMS: list[Form] = [{"LAYERS": partners(wires)} for wires in WIRES]
MIX_FORMS: list[Form] = [{"SIZE": 1, "COLUMNS": 8 * THREADS}, {"SIZE": MIX_GROUP, "COLUMNS": 4 * THREADS}]

_COMPILED: set[tuple[Any, ...]] = set()  # the programs that have all their forms


class TritonKernels(Kernels):
    def rank_mean(self, low: int, high: int, keep: int | None, dtype: torch.dtype) -> tuple[Tensor, Flag]:
        result = self._sort(triton_sort.rank_mean, dtype, low, high, keep or 0, WINDOWED=keep is not None)
        return result or super().rank_mean(low, high, keep, dtype)

    def clamped_sum(self, weights: Floats, trim: int) -> tuple[Tensor, Flag]:
        result = self._sort(triton_sort.clamped_sum, self.dtype, self._put(weights), trim)
        return result or super().clamped_sum(weights, trim)

    def variances(self, scales: Floats) -> tuple[Tensor, Flag]:
        out, finite, columns = self.matrix.new_empty(self.d), self._true(), 8 * THREADS
        arguments = (self._offsets(np.arange(self.n)), self._put(scales), out, finite, self.n, self.d)
        self._launch(triton_mix.variances, _ceil_div(self.d, columns), *arguments, COLUMNS=columns)
        return out, finite

    def mix(self, weights: Floats, out: Tensor) -> Flag:
        outputs = len(weights)
        form = MIX_FORMS[outputs > 1]
        size, columns = form["SIZE"], form["COLUMNS"]
        groups, finite = _ceil_div(outputs, size), self._true()
        factors = np.zeros((self.n, groups * size))
        factors[:, :outputs] = weights.T
        offsets = self._offsets(np.arange(self.n))
        arguments = (offsets, self._put(factors), out, finite, self.n, self.d, outputs, out.stride(0))
        self._compile(triton_mix.mix, MIX_FORMS, *arguments)
        self._launch(triton_mix.mix, groups * _ceil_div(self.d, columns), *arguments, **form)
        return finite

    def distances(self, exact: bool, scales: Floats | None = None, column_scales: Tensor | None = None) -> Floats:
        column_scales = None if column_scales is None else column_scales.contiguous()
        return self._pair_sums("distance", exact, scales, column_scales)

    def gram(self, exact: bool, centre: int | None = None) -> Floats:
        return self._pair_sums("product" if centre is None else "centred", exact, centre=centre or 0)

    def distances_to(self, point: Tensor | None) -> Floats:
        return self._row_sums("norm" if point is None else "distance", point)

    def dots(self, point: Tensor) -> Floats:
        return self._row_sums("product", point)

    def _sort(self, program: Any, dtype: torch.dtype, *own: Any, **constants: Any) -> tuple[Tensor, Flag] | None:
        """Return None for more rows than any network has wires. It compiles even then, since some may drop out."""
        out, finite = self.matrix.new_empty(self.d, dtype=dtype), self._true()
        arguments = (self._offsets(self._in_groups(WIRES[-1])), out, finite, self.n, self.d, *own)
        self._compile(program, SORT_FORMS, *arguments, **constants, COLUMNS=THREADS)
        for wires, form in zip(WIRES, SORT_FORMS, strict=True):
            if self.n <= wires:
                self._launch(program, _ceil_div(self.d, THREADS), *arguments, **constants, COLUMNS=THREADS, **form)
                return out, finite
        return None

    def _row_sums(self, term: str, point: Tensor | None) -> Floats:
        if point is not None and point.shape != (self.d,):
            raise ValueError(f"the point has shape {tuple(point.shape)}, but the rows have {self.d} columns")
        groups = self._in_groups(ROW_GROUP)
        spans, steps = self._spans(len(groups))
        sums = self.matrix.new_empty((spans, groups.size), dtype=torch.float64)
        point = None if point is None else point.contiguous()
        arguments = (self._offsets(groups), point, sums, self.d, steps, len(groups))
        constants = {"TERM": term, "SIZE": ROW_GROUP, "COLUMNS": THREADS}
        self._launch(triton_sums.row_sums, spans * len(groups), *arguments, **constants)
        return sums.sum(dim=0).cpu().numpy()[: self.n]

    def _pair_sums(
        self, term: str, exact: bool, scales: Floats | None = None, column_scales: Tensor | None = None, centre: int = 0
    ) -> Floats:
        kinds = [tl.float64] if self.dtype == torch.float64 or term == "centred" else [tl.float32, tl.float64]
        kind = kinds[-1 if exact else 0]
        triangle = self.n <= LARGEST_TRIANGLE[kind]
        form = _pair_form(kind, triangle)
        size = form["SIZE"]
        groups = self._in_groups(size)
        blocks = groups[np.transpose(np.triu_indices(len(groups)))]  # each is a left and a right group
        lefts, rights = np.triu_indices(size) if triangle else np.indices((size, size)).reshape(2, -1)
        spans, steps = self._spans(len(blocks))
        sums = self.matrix.new_empty((spans, len(blocks), len(lefts)), dtype=torch.float64)
        factors = self._put((np.ones(self.n) if scales is None else scales)[blocks])
        origin = int(self.take[centre]) * self.matrix.stride(0)
        arguments = (self._offsets(blocks), factors, column_scales, sums, self.d, steps, len(blocks), origin)
        forms = [_pair_form(each, is_triangle) for each in kinds for is_triangle in (True, False)]
        self._compile(triton_sums.pair_sums, forms, *arguments, TERM=term)
        self._launch(triton_sums.pair_sums, spans * len(blocks), *arguments, TERM=term, **form)
        square = np.zeros((self.n, self.n))
        square[blocks[:, 0, lefts], blocks[:, 1, rights]] = sums.sum(dim=0).cpu().numpy()
        return mirrored(square)

    def _spans(self, programs_per_span: int) -> tuple[int, int]:
        """Return into how many spans to cut the columns, and the number of tiles in each."""
        tiles = _ceil_div(self.d, THREADS)
        steps = max(1, min(tiles * programs_per_span // ENOUGH_PROGRAMS, tiles, MOST_STEPS))
        return _ceil_div(tiles, steps), steps

    def _offsets(self, rows: Indices) -> Tensor:
        return self._put(self.take[rows].astype(np.int64) * self.matrix.stride(0))

    def _compile(self, program: Any, forms: Sequence[Form], *arguments: Any, **constants: Any) -> None:
        dtypes = [getattr(argument, "dtype", None) for argument in arguments]
        key = (program, self.matrix.device, self.dtype, *dtypes, *constants.items())
        if key not in _COMPILED:
            for form in forms:
                self._launch(program, 0, *arguments, **constants, **form)  # an empty grid loads it, and runs nothing
            _COMPILED.add(key)

    def _launch(self, program: Any, count: int, *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device_of(self.matrix):
            # The programs fuse where they mean to. A scale fused into a difference would set equal rows apart.
            program[(count,)](self.matrix, *arguments, **constants, num_warps=THREADS // 32, enable_fp_fusion=False)


def _pair_form(kind: Any, is_triangle: bool) -> Form:
    size = LARGEST_TRIANGLE[kind] if is_triangle else BLOCK_SIDE[kind]
    return {"SUM": kind, "TRIANGLE": is_triangle, "SIZE": size, "COLUMNS": THREADS}


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)
