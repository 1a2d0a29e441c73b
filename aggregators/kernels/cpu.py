"""The kernels on the CPU: lays out the arguments of the compiled programs, and launches them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.aggregators.kernels import compiler, programs, selection, sort_programs
from quorumsgd.aggregators.kernels.emitter import FRAME_SLOTS, STRIDE, Element
from quorumsgd.aggregators.kernels.network import comparators, layers
from quorumsgd.aggregators.kernels.plain import SMALLEST_FLOAT32_SUM, Flag, Floats, Indices, Kernels, mirrored, round_up
from quorumsgd.aggregators.kernels.sort_programs import Fixed
from quorumsgd.aggregators.kernels.threads import run_kernel, thread_count
from quorumsgd.aggregators.kernels.wires import BLOCK, SPARE_WIRES

FEW_ROWS = 128  # beyond this an unrolled network takes seconds to compile
WORTH_UNROLLING = 1 << 14  # columns; with fewer it takes hundreds of passes to win back the time to compile
LARGEST_GROUP = 8  # rows that a weighted sum reads side by side
ELEMENTS_PER_THREAD = 1 << 18  # less work than this does not repay waking a thread
ELEMENTS = {
    torch.bfloat16: Element.BFLOAT16,
    torch.float16: Element.FLOAT16,
    torch.float32: Element.FLOAT32,
    torch.float64: Element.FLOAT64,
}


def padded_matrix(n: int, d: int, dtype: torch.dtype) -> Tensor:
    """Return an uninitialised n x d matrix with room for a kernel's tail after each row.

    Rows start an odd number of cache lines apart: a power of two would put a whole column in one cache set.
    """
    pitch = ((d // STRIDE + 1) * STRIDE * dtype.itemsize // programs.CACHE_LINE | 1) * programs.CACHE_LINE
    return torch.from_numpy(_aligned(n * pitch)).view(dtype).view(n, -1)[:, :d]


def empty_matrix(n: int, d: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a contiguous one. On the CPU it has huge pages, since small ones cost more to map than to fill."""
    if device.type != "cpu" or not d:
        return torch.empty(n, d, dtype=dtype, device=device)
    return torch.from_numpy(_aligned(n * d * dtype.itemsize)).view(dtype).view(n, d)


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + programs.CACHE_LINE, np.uint8)  # numpy asks for huge pages; torch does not
    start = -memory.ctypes.data % programs.CACHE_LINE
    return memory[start : start + size]


def _as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()  # numpy lacks that dtype


def _destination(out: Tensor) -> list[int]:
    return [out.data_ptr(), out.stride(0) * out.element_size(), len(out)]


@lru_cache(64)
def _network_table(n: int, block: int, wanted: range | None) -> NDArray[np.int64]:
    """Return the first wires of the two blocks in each comparison: layer by layer, so that none waits for the last."""
    pairs = np.array(sum(layers(comparators(-(-n // block), wanted)), []), np.int64).reshape(-1, 2)
    if block > 1:  # the kernel has sorted them two at a time
        pairs = pairs[pairs[:, 0] // 2 != pairs[:, 1] // 2]
    return pairs * block


class CpuKernels(Kernels):
    def __init__(self, matrix: Tensor, take: Indices) -> None:
        super().__init__(matrix, take)
        self._machine = compiler.host()
        self._element, self._size = ELEMENTS[matrix.dtype], self.dtype.itemsize
        self._body = self.d // STRIDE * STRIDE
        most_spans = 64 if self.n <= FEW_ROWS else 8  # each span has its own n x n sums
        self._span_width = round_up(max(4 * programs.PIECE, -(-self.d // most_spans)), programs.PIECE)
        self._spans = -(-self._body // self._span_width)
        self._threads = thread_count(min(self._spans, self.n * self.d // ELEMENTS_PER_THREAD))

    @staticmethod
    def can_read(dtype: torch.dtype) -> bool:
        return compiler.host().widens_float16 if dtype == torch.float16 else dtype in ELEMENTS

    def rank_mean(self, low: int, high: int, keep: int | None, dtype: torch.dtype) -> tuple[Tensor, Flag]:
        out = padded_matrix(1, self.d, dtype)
        sort = Fixed(self.n, range(low, high) if keep is None else None, (low, high, keep or 0))
        return out[0], self._sort(sort_programs.rank_mean, sort, [out.data_ptr()], dtype.itemsize, keep is not None)

    def clamped_sum(self, weights: Floats, trim: int) -> tuple[Tensor, Flag]:
        out, factors = self.new_matrix(1, self.dtype), np.ascontiguousarray(weights, np.float64)
        sort = Fixed(self.n, range(trim, self.n - trim), (trim, self.n - trim))
        return out[0], self._sort(sort_programs.clamped_sum, sort, [out.data_ptr(), factors.ctypes.data])

    def variances(self, scales: Floats) -> tuple[Tensor, Flag]:
        out, factors = self.new_matrix(1, self.dtype), np.append(scales, 1 / self.n).astype(f"f{self._size}")
        arguments = [out.data_ptr(), self.n, factors.ctypes.data, factors[-1:].ctypes.data]
        return out[0], self._launch(self._compiled(programs.variances), self.take, arguments)

    def sign_sums(self) -> tuple[Tensor, Flag]:
        out = self.new_matrix(1, self.dtype)
        return out[0], self._launch(self._compiled(programs.sign_sums), self.take, [out.data_ptr(), self.n])

    def new_matrix(self, n: int, dtype: torch.dtype) -> Tensor:
        return padded_matrix(n, self.d, dtype)

    def mix(self, weights: Floats, out: Tensor) -> bool:
        size, most = out.element_size(), (weights != 0).sum(axis=1).max()
        # One output is bound by memory. Many dense ones are bound by arithmetic, and summed in their own dtype.
        sizes = np.abs(weights[weights != 0])
        fit_float32 = ((sizes > SMALLEST_FLOAT32_SUM) & (sizes < 1 / SMALLEST_FLOAT32_SUM)).all()
        if len(weights) > 1 and 4 * most > self.n and fit_float32:
            factors = np.ascontiguousarray(weights, f"f{size}")
            kernel = self._compiled(programs.dense_mix, size)
            return self._launch(kernel, self.take, [*_destination(out), self.n, factors.ctypes.data])
        return self._mix_in_float64(weights, out)

    def _mix_in_float64(self, weights: Floats, out: Tensor, floors: Floats | None = None) -> bool:
        counts = (weights != 0).sum(axis=1)
        most = max(1, int(counts.max()))
        groups = -(-most // LARGEST_GROUP)
        group = -(-most // groups)
        # Each output gets the same number of terms: the spare ones repeat its first row with weight 0.
        term, each = np.arange(groups * group), np.arange(len(weights))[:, None]
        real = term < counts[:, None]
        sources = np.ascontiguousarray((weights == 0).argsort(axis=1, kind="stable")[each, term * real])
        factors = np.ascontiguousarray(weights[each, sources] * real, np.float64)
        cuts = np.empty(0) if floors is None else floors[sources].astype(f"f{self._size}")
        arguments = [*_destination(out), len(term), sources.ctypes.data, factors.ctypes.data, cuts.ctypes.data]
        kernel = self._compiled(programs.mix, out.element_size(), group, floors is not None)
        return self._launch(kernel, self.take, arguments)

    def distances(self, exact: bool, scales: Floats | None = None, column_scales: Tensor | None = None) -> Floats:
        sum_size = 8 if exact else self._size
        if column_scales is None:
            return self._pair_sums(sum_size, "distance" if scales is None else "scaled", 0, scales)
        scales = np.ones(self.n) if scales is None else scales
        return self._pair_sums(sum_size, "rescaled", 0, scales, column_scales.to(self.dtype))

    def gram(self, exact: bool, centre: int | None = None) -> Floats:
        return self._pair_sums(8 if exact else self._size, "product" if centre is None else "centred", centre or 0)

    def distances_to(self, point: Tensor | None) -> Floats:
        return self._row_sums("norm" if point is None else "distance", point).ravel()

    def dots(self, point: Tensor) -> Floats:
        return self._row_sums("product", point).ravel()

    def distances_and_dots(self, point: Tensor) -> Floats:
        return self._row_sums("distance product", point)

    def added_to(self, vectors: Sequence[Tensor], limit: float) -> tuple[Tensor, Flag]:
        out, most = self.new_matrix(self.n, self.dtype), np.array(limit, f"f{self._size}")
        arguments = [*_destination(out), most.ctypes.data]
        return out, self._launch(self._compiled(programs.added_to), self.take, arguments, *vectors)

    def floors(self, layers: list[slice], k: int) -> Floats:
        if sum(at.stop - at.start for at in layers) < selection.FEWEST_COLUMNS:
            return super().floors(layers, k)
        bracket = selection.Bracket.around(k, self.matrix, self.take, layers, self.dtype)
        for at in layers:
            self.within(at)._launch(self._compiled(selection.fill_bracket), self.take, bracket.arguments())
        floors = np.array([bracket.above_kth_largest(row, k) for row in range(self.n)])
        if (is_missed := np.isnan(floors)).any():
            floors[is_missed] = Kernels(self.matrix, self.take[is_missed]).floors(layers, k)
        return floors

    def census(self, floors: Floats) -> Floats:
        sums, cuts = np.zeros((self._spans + 1, 3, self.n)), floors.astype(f"f{self._size}")
        self._launch(self._compiled(programs.census), self.take, [sums.ctypes.data, self.n, cuts.ctypes.data])
        return np.asarray(sums.sum(axis=0))

    def sparse_sum(self, weights: Floats, floors: Floats) -> Tensor:
        out = self.new_matrix(1, self.dtype)
        self._mix_in_float64(weights[None], out, floors)
        return out[0]

    def _sort(self, program: compiler.Program, sort: Fixed, addresses: list[int], *parameters: Any) -> bool:
        is_unrolled = self.n <= FEW_ROWS and self.d >= WORTH_UNROLLING
        # Few rows have one network either way, so the order of a mean's terms does not depend on the rows' length.
        block, wanted = (1, sort.wanted) if self.n <= FEW_ROWS else (BLOCK, None)
        kernel = self._compiled(program, sort if is_unrolled else None, block, *parameters)
        wires = self._memory_for_each_thread((self.n + SPARE_WIRES) * self._machine.vector_bytes)
        table = _network_table(self.n, block, wanted)
        arguments = [wires.ctypes.data, self.n, table.ctypes.data, table.size, *addresses, *sort.ranks]
        return self._launch(kernel, self.take, arguments)

    def _pair_sums(
        self, sum_size: int, term: str, centre: int, scales: Floats | None = None, column_scales: Tensor | None = None
    ) -> Floats:
        take = self.take[self._in_groups(self._machine.tile).ravel()]
        sums = np.zeros((self._spans + 1, len(take), len(take)))
        scales = np.empty(0) if scales is None else np.resize(scales, len(take))
        is_widened, is_scaled_often = self._element.size < self._size, term == "rescaled" and self.n > FEW_ROWS
        is_staged = is_widened or is_scaled_often
        stage = self._memory_for_each_thread(is_staged * len(take) * (programs.PIECE * sum_size + programs.CACHE_LINE))
        arguments = [sums.ctypes.data, len(take), centre, scales.ctypes.data, stage.ctypes.data]
        self._launch(self._compiled(programs.pair_sums, sum_size, term, is_staged), take, arguments, column_scales)
        return mirrored(sums.sum(axis=0)[: self.n, : self.n])

    def _row_sums(self, term: str, point: Tensor | None) -> Floats:
        take = self.take[self._in_groups(programs.CHAINS).ravel()]
        sums = np.zeros((self._spans + 1, len(term.split()), len(take)))
        kernel = self._compiled(programs.row_sums, self._element if point is None else ELEMENTS[point.dtype], term)
        self._launch(kernel, take, [sums.ctypes.data, len(take)], point)
        return np.asarray(sums.sum(axis=0)[:, : self.n])

    def _memory_for_each_thread(self, size: int) -> NDArray[np.uint8]:
        return _aligned(self._threads * size)

    def _compiled(self, program: compiler.Program, *parameters: Any) -> Any:
        return compiler.compiled(self._machine, program, self._element, *parameters)

    def _launch(self, kernel: Any, take: Indices, arguments: list[int], *vectors: Tensor | None) -> bool:
        """Run a kernel on all columns, and return whether what it watched was finite. Vectors follow the rows."""
        given = [_as_array(vector.contiguous()) for vector in vectors if vector is not None]
        matrix = _as_array(self.matrix)
        if any(vector.shape != (self.d,) for vector in given) or matrix.strides[1] != matrix.itemsize and self.d > 1:
            raise ValueError("a kernel needs contiguous rows of one length")
        tails = np.zeros((len(take) + len(given), STRIDE * 8), np.uint8)  # with room for any dtype
        tails.view(matrix.dtype)[: len(take), : self.d - self._body] = matrix[take, self._body :]
        table = np.empty((2, len(tails)), np.int64)
        table[0, : len(take)] = self.matrix.data_ptr() + take * matrix.strides[0]
        # A tail's address is set back, so that its columns keep their numbers.
        table[1] = tails.ctypes.data + np.arange(len(tails)) * tails.strides[0] - self._body * matrix.itemsize
        for place, vector in enumerate(given, len(take)):
            tails[place].view(vector.dtype)[: self.d - self._body] = vector[self._body :]
            table[0, place] = vector.ctypes.data
            table[1, place] += self._body * (matrix.itemsize - vector.itemsize)
        address = table.ctypes.data
        frame = [0, 0, self._spans, self._span_width, self._body, address, address + table.strides[0]]
        slots = np.array(frame + arguments, np.int64)
        run_kernel(kernel, slots.ctypes.data, self._threads)
        return not slots[FRAME_SLOTS.index("non_finite")]
