"""The rows that a rule sees: a matrix, or a linear mix of one that is never stored whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels import kernels_for
from quorumsgd.aggregators.kernels.plain import (
    SMALLEST_FLOAT32_SUM,
    Flag,
    Floats,
    Indices,
    Kernels,
    column_blocks,
    widened,
)
from quorumsgd.hardware.devices import move

LARGEST_SQUARABLE = 1e140  # a float64 beyond this has no distance or norm that float64 can hold
LARGEST_SUM = 1e300  # of squares, so that a rule can still add up many of them
SHORTEST = 1e-150  # a float64 length below this is too small, since the squares that make it up underflow
MANY_COLUMNS = 1 << 16  # from here on the rounding of short float32 sums averages out to about 1e-9


class UnusableRows(Exception):
    """A pass met rows that are not finite, or too large to square. The chain drops them and starts again."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices


class Slices(Protocol):
    """Processes that each hold some columns of all rows, and apply one rule in step.

    They may hold different numbers of columns, so which sums a rule takes must not depend on `Rows.d`.
    """

    @property
    def d(self) -> int:
        """The length of a whole row. Any further columns are zero."""

    def sum(self, part: Floats) -> Floats:
        """Add up an array from each, to the same bits on all."""

    def places(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """For columns of the whole rows, return whether each is here, and if so where."""

    def within(self, columns: slice) -> tuple[slice, "Slices"]:
        """For a run of the whole rows' columns, return where those that are here lie, and who holds that run."""


@dataclass
class _Input:
    """What the views of one matrix share: the rows in play, and whether a pass has seen that they are all finite."""

    matrix: Tensor
    in_play: Indices
    checked: bool
    slices: Slices | None = None


@dataclass(frozen=True)
class Rows:
    """n rows of length d. Each method is one pass, and results of size n or n x n are float64 numpy arrays.

    Whichever pass comes first also finds non-finite rows, so a rule never gets a result that one has touched.
    """

    _input: _Input
    _take: Indices
    _mix: Floats | None = None  # if set, the rows are _mix @ matrix[_take]

    @classmethod
    def of(
        cls, matrix: Tensor, take: Indices | None = None, checked: bool = False, slices: Slices | None = None
    ) -> "Rows":
        take = np.arange(len(matrix)) if take is None else take
        return cls(_Input(matrix, take, checked, slices), take)

    def __len__(self) -> int:
        return len(self._take if self._mix is None else self._mix)

    @property
    def d(self) -> int:
        return self._input.matrix.shape[1]

    @property
    def whole_d(self) -> int:
        """It is `d`, unless other processes hold other columns."""
        return self._input.slices.d if self._input.slices else self.d

    @property
    def device(self) -> torch.device:
        return self._input.matrix.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the vectors that passes return: half precision is widened."""
        return widened(self._input.matrix.dtype)

    def subset(self, indices: Indices) -> "Rows":
        if self._mix is None:
            return replace(self, _take=self._take[indices])
        return replace(self, _mix=self._mix[indices])

    def within(self, columns: slice) -> "Rows":
        """Return the rows in these columns only, without a copy. A process with none of them gets a column of zeros."""
        if columns == slice(0, self.whole_d):
            return self
        matrix, slices = self._input.matrix, self._input.slices
        if slices is not None:
            columns, slices = slices.within(columns)
        part = matrix[:, columns] if columns.start < columns.stop else matrix.new_zeros(len(matrix), 1)
        return Rows(replace(self._input, matrix=part, slices=slices), self._take, self._mix)

    def mixed(self, weights: Floats) -> "Rows":
        """Return the rows `weights @ self`, without computing them."""
        return replace(self, _mix=weights if self._mix is None else self._through_mix(weights))

    def input_weights(self, weights: Floats) -> Floats:
        """Express weights on these rows as weights on all rows of the matrix."""
        spread = np.zeros(len(self._input.matrix))
        spread[self._take] = self._on_taken(weights)
        return spread

    def rank_mean(self, low: int, high: int, keep: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Average each column's sorted values low..high-1 or, with `keep`, the `keep` values nearest to that."""
        return self._per_column(lambda kernels: kernels.rank_mean(low, high, keep, dtype or self.dtype))

    def median(self, keep: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return self.rank_mean((len(self) - 1) // 2, len(self) // 2 + 1, keep, dtype)

    def weighted_sum(self, weights: Floats) -> Tensor:
        weights = self._on_taken(weights)
        (used,) = weights.nonzero()
        if not len(used):
            self.check()
            return self._input.matrix.new_zeros(self.d, dtype=self.dtype)

        def one_row(kernels: Kernels) -> tuple[Tensor, Flag]:
            out = kernels.new_matrix(1, self.dtype)
            return out[0], kernels.mix(weights[None, used], out)

        return Rows(self._input, self._take[used])._per_column(one_row)

    def clamped_sum(self, weights: Floats, trim: int) -> Tensor:
        """Return the weighted sum, held within each column's values once `trim` are dropped from either end."""
        return self._per_column(lambda kernels: kernels.clamped_sum(weights, trim))

    def variances(self) -> Tensor:
        """Return each column's variance. The rows must be short enough to square in their own dtype."""
        rows, scales = self._unscaled()
        return rows._per_column(lambda kernels: kernels.variances(np.ones(len(self)) if scales is None else scales))

    def sign_sums(self) -> Tensor:
        return self._per_column(lambda kernels: kernels.sign_sums())

    def mean_over_columns(self, vector: Tensor) -> Tensor:
        if self._input.slices is None:
            return vector.mean()
        return vector.new_tensor(self._over_slices(np.array([vector.sum().item()]))[0] / self.whole_d)

    def distances(self, column_scales: Tensor | None = None) -> Floats:
        """Return the squared distances between the rows, exactly symmetric."""
        rows, scales = self._unscaled()

        def of_block(kernels: Kernels, at: slice, exact: bool = False) -> Floats:
            return kernels.distances(exact, scales, None if column_scales is None else column_scales[at])

        rough = rows._total(of_block)
        if _has_headroom(rough) and (rough < SMALLEST_FLOAT32_SUM).sum(axis=1).max() <= len(self) // 2:
            self._saw_finite()
            return rough
        return rows._summed(partial(of_block, exact=True))

    def rescaled_distances(self, column_scales_for: Callable[[Tensor], Tensor]) -> Floats:
        """Return the distances with the columns' scales that follow from their variances."""
        return self.distances(column_scales_for(self.variances()))

    def gram(self, centre: int | None = None) -> Floats:
        """Return the inner products of the rows, seen from row `centre` or from the origin."""
        if centre is None and self.whole_d >= MANY_COLUMNS:
            rough = self._total(lambda kernels, _: kernels.gram(False))
            if _has_headroom(rough) and rough.diagonal().min() > SMALLEST_FLOAT32_SUM:
                self._saw_finite()
                return rough
        return self._summed(lambda kernels, _: kernels.gram(True, centre))

    def distances_to(self, point: Tensor | None) -> Floats:
        """Return the squared distance of each row to a float32 or float64 point, or to the origin."""
        return self._summed(lambda kernels, at: kernels.distances_to(None if point is None else point[at]))

    def distances_to_row(self, index: int) -> Floats:
        return self._summed(lambda kernels, _: kernels.distances_to(kernels.matrix[int(kernels.take[index])]))

    def raw_distances_to(self, point: Tensor) -> Floats:
        """Return the same without looking for non-finite rows, whose distances are then NaN or Inf."""
        return self._total(lambda kernels, at: kernels.distances_to(point[at]))

    def norms(self) -> Floats:
        return np.sqrt(self.distances_to(None))

    def dots(self, point: Tensor) -> Floats:
        return self._summed(lambda kernels, at: kernels.dots(point[at]))

    def distances_and_dots(self, point: Tensor) -> Floats:
        """Return both as the rows of one array, which on a CPU takes one pass."""
        return self._summed(lambda kernels, at: kernels.distances_and_dots(point[at]))

    def columns(self, which: Tensor | slice, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of some columns. Indices count within the whole rows, and a slice within these."""
        self.check()
        matrix, slices = self._input.matrix, self._input.slices
        if isinstance(which, slice):
            block = matrix[:, which]
        elif slices is None:
            block = matrix.gather(1, move(which, self.device).expand(len(matrix), -1))
        else:
            is_here, places = slices.places(move(which, self.device))
            own = matrix[:, places].where(is_here, 0).double().cpu().numpy()
            block = torch.from_numpy(self._over_slices(own)).to(matrix)
        block = block.index_select(0, self._on_device(self._take))
        if self._mix is not None:
            kernels = kernels_for(self.device)(block.to(self.dtype).contiguous(), np.arange(len(block)))
            block = kernels.new_matrix(len(self), dtype or self.dtype)
            kernels.mix(self._mix, block)
        return block.to(dtype or self.dtype)

    def kernels(self) -> Kernels:
        """Return the passes over these rows, or over a copy if they cannot be read in place. They check nothing."""
        kind = kernels_for(self.device)
        if self._mix is None and self._is_readable():
            return kind(self._input.matrix, self._take)
        return kind(self.columns(slice(None)).contiguous(), np.arange(len(self)))

    def added_to(self, vectors: Sequence[Tensor], limit: float) -> Tensor:
        """Return a new matrix: each row plus its own vector, clamped to a size of `limit`."""
        sums, finite = self.kernels().added_to([move(each, self.device).to(self.dtype) for each in vectors], limit)
        self._heed(finite)
        self._saw_finite()
        return sums

    def changes(self, columns: Tensor, record: Tensor | None, places: Indices) -> tuple[Floats, Tensor]:
        """Compare some columns with the rows `places` of a record of them, which is zero where it has none yet.

        Return the inner products of the changes, and a record that has these rows in those places.
        """
        sample, at = self.columns(columns), self._on_device(places)
        record = self._grown(record, sample, places)
        changes = sample.double() - record[at]
        return (changes @ changes.T).cpu().numpy(), record.index_copy(0, at, sample)

    def check(self) -> None:
        """Make sure that the input is finite, with a pass of its own if no other pass has shown it."""
        if not self._input.checked:
            everything = Rows(self._input, self._input.in_play)
            if not np.isfinite(everything._total(lambda kernels, _: kernels.distances_to(None))).all():
                self._find_unusable(np.inf)
            self._input.checked = True

    def _on_device(self, indices: Indices) -> Tensor:
        return move(torch.from_numpy(indices), self.device)

    def _grown(self, record: Tensor | None, sample: Tensor, places: Indices) -> Tensor:
        known = sample[:0] if record is None else move(record, self.device).to(sample.dtype)
        lacking = int(places.max()) + 1 - len(known)
        return torch.cat([known, sample.new_zeros(lacking, sample.shape[1])]) if lacking > 0 else known

    def _on_taken(self, weights: Floats) -> Floats:
        """Express weights on these rows as weights on the rows that are taken from the matrix."""
        if self._mix is None:
            return weights
        with one_blas_thread:
            return weights @ self._mix

    @one_blas_thread
    def _through_mix(self, weights: Floats) -> Floats:
        assert self._mix is not None
        distinct, position = np.unique(weights, axis=0, return_inverse=True)  # equal rows must stay exactly equal
        return np.asarray((distinct @ self._mix)[position.reshape(-1)])

    def _unscaled(self) -> tuple["Rows", Floats | None]:
        """Split off a mix that only scales each row, which the distance kernel can apply as it reads."""
        if self._mix is not None and len(self._mix) == len(self._take) == np.count_nonzero(self._mix):
            scales = self._mix.diagonal()
            if scales.min() > SMALLEST_FLOAT32_SUM and scales.max() < 1 / SMALLEST_FLOAT32_SUM:
                return Rows(self._input, self._take), scales
        return self, None

    def _geometry_dtype(self) -> torch.dtype:
        """Averages of rows are kept in float64, since rounding them would let a common offset change distances."""
        averages = self._mix is not None and np.count_nonzero(self._mix) > len(self._mix)
        return torch.float64 if averages else self.dtype

    def _is_readable(self) -> bool:
        matrix = self._input.matrix
        return kernels_for(self.device).can_read(matrix.dtype) and matrix.stride(1) == 1

    def _blocks(self, mix_dtype: torch.dtype) -> Iterator[tuple[slice, Kernels]]:
        """Yield all columns at once if the kernels can read them in place, else block by block in reused memory."""
        matrix, kind = self._input.matrix, kernels_for(self.device)
        native = self._is_readable()
        if native and self._mix is None:
            yield slice(0, self.d), kind(matrix, self._take)
            return
        if self._mix is not None:
            self.check()
        converted = mixed = None
        for at in column_blocks(len(matrix), self.d, self.device):
            block = matrix[:, at]
            if not native:
                converted = block.new_empty(block.shape, dtype=self.dtype) if converted is None else converted
                block = converted[:, : block.shape[1]].copy_(block)
            kernels = kind(block, self._take)
            if self._mix is not None:
                mixed = kernels.new_matrix(len(self), mix_dtype) if mixed is None else mixed[:, : kernels.d]
                kernels.mix(self._mix, mixed)
                kernels = kind(mixed, np.arange(len(self)))
            yield at, kernels

    def _per_column(self, run: Callable[[Kernels], tuple[Tensor, Flag]]) -> Tensor:
        if self._input.slices:  # all processes must drop a row that one finds non-finite
            self.check()
        whole = None
        for at, kernels in self._blocks(self.dtype):
            part, finite = run(kernels)
            self._heed(finite)
            if len(part) == self.d:
                whole = part
            else:
                whole = part.new_empty(self.d) if whole is None else whole
                whole[at] = part
        self._saw_finite()
        assert whole is not None
        return whole

    def _total(self, run: Callable[[Kernels, slice], Floats]) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            own = np.asarray(sum(run(kernels, at) for at, kernels in self._blocks(self._geometry_dtype())))
            return self._over_slices(own)

    def _over_slices(self, own: Floats) -> Floats:
        return self._input.slices.sum(own) if self._input.slices else own

    def _summed(self, run: Callable[[Kernels, slice], Floats]) -> Floats:
        total = self._total(run)
        if not _has_headroom(total):
            self._find_unusable(np.inf)  # first, since the other rows may have room without those
            self._find_unusable(LARGEST_SQUARABLE)
        self._saw_finite()
        return total

    def _heed(self, finite: Flag) -> None:
        if not self._input.checked and not finite:  # in this order, since a GPU's verdict must be waited for
            self._find_unusable(np.inf)

    def _saw_finite(self) -> None:
        """Note that a pass found these rows finite, and check the others if it did not read them all."""
        if len(self._take) == len(self._input.in_play):
            self._input.checked = True
        self.check()

    def _find_unusable(self, limit: float) -> None:
        matrix, in_play = self._input.matrix, self._input.in_play
        largest = torch.maximum(matrix.amax(dim=1), -matrix.amin(dim=1)).double().cpu().numpy()[in_play]
        unusable = in_play[self._over_slices(np.where(largest < limit, 0.0, 1.0)) > 0]
        if len(unusable):
            raise UnusableRows(unusable)
        self._input.checked = True


def _has_headroom(sums: Floats) -> bool:
    """Return whether all sums are finite, and far enough from overflow for the arithmetic of a rule."""
    return bool(np.abs(sums).max() < LARGEST_SUM)
