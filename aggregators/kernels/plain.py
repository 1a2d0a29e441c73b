"""The kernels' interface, implemented in plain torch for any device and any n."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.hardware.devices import move

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flag = bool | Tensor  # on a GPU a 0-dim tensor, whose value only those who need it wait for

SMALLEST_FLOAT32_SUM = 1e-24  # below this the products in a float32 sum start to underflow


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which rows of this one are computed with."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def column_blocks(n: int, d: int, device: torch.device) -> Iterator[slice]:
    """Cut d columns so that a temporary of n rows stays small: in cache on a CPU, and a few launches on a GPU."""
    width = max(1024, (1 << 22 if device.type == "cpu" else 1 << 24) // n // 1024 * 1024)
    return (slice(start, min(start + width, d)) for start in range(0, d, width))


class Kernels:
    """Passes over the rows `take` of a matrix whose rows are contiguous, and of a dtype that they can read.

    A NaN or Inf in the rows makes every sum that reads it non-finite. Passes that return columns say instead
    whether all that they read was finite. So no pass needs another pass to check its input.

    Passes that return columns never wait for the device. The others wait once, for their small result.
    """

    def __init__(self, matrix: Tensor, take: Indices) -> None:
        self.matrix, self.take = matrix, take
        self.n, self.d = len(take), matrix.shape[1]
        self.dtype = widened(matrix.dtype)

    @staticmethod
    def can_read(dtype: torch.dtype) -> bool:
        return dtype == widened(dtype)

    def rank_mean(self, low: int, high: int, keep: int | None, dtype: torch.dtype) -> tuple[Tensor, Flag]:
        """Average each column's ranks low..high-1 or, with `keep`, the `keep` values nearest to that average."""
        out = self.matrix.new_empty(self.d, dtype=dtype)
        finite = self._true()
        for columns, block in self._blocks():
            mean = block.sort(dim=0).values[low:high].double().mean(dim=0)
            if keep is not None:
                nearest = (block - mean).abs().argsort(dim=0, stable=True)[:keep]
                mean = block.gather(0, nearest).double().mean(dim=0)
            out[columns] = mean
            finite &= block.isfinite().all()
        return out, _flag(finite)

    def clamped_sum(self, weights: Floats, trim: int) -> tuple[Tensor, Flag]:
        """Sum the weighted rows in float64, and clamp each column's sum to its ranks trim..n-1-trim."""
        out, factors = self.matrix.new_empty(self.d), self._put(weights)
        finite = self._true()
        for columns, block in self._blocks():
            ranked = block.sort(dim=0).values
            out[columns] = (factors @ block.double()).clamp(ranked[trim], ranked[-1 - trim])
            finite &= block.isfinite().all()
        return out, _flag(finite)

    def variances(self, scales: Floats) -> tuple[Tensor, Flag]:
        """Return each column's variance over the rows, each times its scale. It may overflow."""
        out, stretch = self.matrix.new_empty(self.d), self._put(scales[:, None])
        for columns, block in self._blocks():
            out[columns] = (block.double() * stretch).var(dim=0, correction=0)
        return out, _flag(out.isfinite().all())

    def sign_sums(self) -> tuple[Tensor, Flag]:
        out, finite = self.matrix.new_empty(self.d), self._true()
        for columns, block in self._blocks():
            finite &= block.isfinite().all()
            out[columns] = block.sign_().sum(dim=0)
        return out, _flag(finite)

    def new_matrix(self, n: int, dtype: torch.dtype) -> Tensor:
        """Return an uninitialised matrix that `mix` can write to, as can the kernels of any narrower matrix."""
        return self.matrix.new_empty((n, self.d), dtype=dtype)

    def mix(self, weights: Floats, out: Tensor) -> Flag:
        """Write weights @ rows to a `new_matrix`. A single row is summed in float64."""
        distinct, position = np.unique(weights, axis=0, return_inverse=True)  # equal rows must stay equal
        factors, spread = self._put(distinct), self._put(position.reshape(-1))
        for columns, block in self._blocks():
            out[:, columns] = (factors @ block.double())[spread]
        return _flag(out.isfinite().all())

    def distances(self, exact: bool, scales: Floats | None = None, column_scales: Tensor | None = None) -> Floats:
        """Return the squared distances of the rows, each times its scale, and each column times its own.

        Unless `exact`, they may overflow.
        """
        return mirrored(self.distances_on_device(scales, column_scales).cpu().numpy())

    def distances_on_device(self, scales: Floats | None, column_scales: Tensor | None) -> Tensor:
        total, stretch = self._zeros(self.n, self.n), 1 if scales is None else self._put(scales[:, None])
        for columns, block in self._blocks():
            rows = block.double() * stretch
            rows = rows if column_scales is None else rows.mul_(column_scales[columns])
            total += torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
        return total

    def gram(self, exact: bool, centre: int | None = None) -> Floats:
        """Return the inner products, after taking row `centre` from every row. Unless `exact`, they may overflow."""
        total = self._zeros(self.n, self.n)
        for _, block in self._blocks():
            rows = block.double() if centre is None else block.double() - block[centre]
            total += rows @ rows.T
        return mirrored(total.cpu().numpy())

    def distances_to(self, point: Tensor | None) -> Floats:
        """Return the squared distances to a point, or to the origin, in float64."""
        total = self._zeros(self.n)
        for columns, block in self._blocks():
            total += (block.double() if point is None else block.double() - point[columns]).square().sum(dim=1)
        return total.cpu().numpy()

    def dots(self, point: Tensor) -> Floats:
        total = self._zeros(self.n)
        for columns, block in self._blocks():
            total += (block.double() * point[columns]).sum(dim=1)
        return total.cpu().numpy()

    def distances_and_dots(self, point: Tensor) -> Floats:
        return np.stack([self.distances_to(point), self.dots(point)])

    def added_to(self, vectors: Sequence[Tensor], limit: float) -> tuple[Tensor, Flag]:
        """Return a new matrix: each row plus its own vector, clamped to a size of `limit`."""
        out = self.matrix.index_select(0, self._put(self.take))
        finite = out.isfinite().all()
        for row, vector in zip(out, vectors, strict=True):
            row += vector
        return out.clamp_(-limit, limit), _flag(finite)

    def within(self, columns: slice) -> Self:
        return type(self)(self.matrix[:, columns], self.take)

    def floors(self, layers: list[slice], k: int) -> Floats:
        """Return the next number above each finite row's k-th largest size in these columns, or else its largest."""
        index = self._put(self.take)
        sizes = torch.cat([self.matrix[:, at].index_select(0, index) for at in layers], dim=1).to(self.dtype).abs_()
        if sizes.is_cpu:  # numpy selects many times faster
            sizes.numpy().partition(-k)
        else:
            sizes = sizes.sort(dim=1).values
        return sizes[:, -k].nextafter(sizes[:, -k:].amax(dim=1)).double().cpu().numpy()

    def census(self, floors: Floats) -> Floats:
        """Of each finite row's values whose size is at least its floor, sum the squares, the signs and their sizes."""
        total = self._zeros(3, self.n)
        for _, block in self._sparse_blocks(floors):
            total += torch.stack([each.sum(dim=1) for each in (block.square(), block.sign(), block.sign().abs_())])
        return total.cpu().numpy()

    def sparse_sum(self, weights: Floats, floors: Floats) -> Tensor:
        """Sum the weighted finite rows in float64, without the values whose size is below their row's floor."""
        out, factors = self.matrix.new_empty(self.d), self._put(weights)
        for columns, block in self._sparse_blocks(floors):
            out[columns] = factors @ block
        return out

    def _sparse_blocks(self, floors: Floats) -> Iterator[tuple[slice, Tensor]]:
        least = self._put(floors[:, None])
        for columns, block in self._blocks():
            yield columns, block.double().mul_(block.abs() >= least)

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        index = self._put(self.take)
        for columns in column_blocks(self.n, self.d, self.matrix.device):
            yield columns, self.matrix[:, columns].index_select(0, index)

    def _in_groups(self, size: int) -> Indices:
        """Return the numbers of the rows, `size` to a line, with the last one repeated to fill its group."""
        return np.minimum(np.arange(round_up(self.n, size)), self.n - 1).reshape(-1, size)

    def _true(self) -> Tensor:
        return self.matrix.new_ones((), dtype=torch.bool)

    def _put(self, array: NDArray[Any]) -> Tensor:
        return move(torch.from_numpy(np.ascontiguousarray(array)), self.matrix.device)

    def _zeros(self, *shape: int) -> Tensor:
        return self.matrix.new_zeros(shape, dtype=torch.float64)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _flag(finite: Tensor) -> Flag:
    return bool(finite) if finite.is_cpu else finite


def mirrored(square: Floats) -> Floats:
    """Copy the upper triangle to the lower one, so that ties between rows are exact."""
    return np.where(np.tri(len(square), k=-1, dtype=bool), square.T, square)
