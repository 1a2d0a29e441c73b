"""Rows that are known combinations of a few vectors on a GPU.

The vectors' inner products are fetched once. After that the host has every length and distance of such rows, and a
search that applies a rule to many of them does not wait for the GPU at each trial.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.blas import one_blas_thread
from quorumsgd.aggregators.kernels.plain import Floats, Indices, mirrored
from quorumsgd.aggregators.rows import Rows

LONGEST = 1e30  # so that no modest combination of the vectors overflows float32


class NotFetched(Exception):
    """The rule needs a result that no inner product gives. It is under way: call `Span.fetch`, and apply it again."""


class Span:
    def __init__(self, vectors: Tensor, points: Sequence[Tensor]) -> None:
        """`points` are the tensors that the last vectors are copies of. A rule may ask for distances to those."""
        self.vectors = Rows.of(vectors, checked=True)
        products = self.vectors.gram()
        self.is_modest = bool(products.diagonal().max() < LONGEST**2)
        self.coordinates = _coordinates(products)
        self.points = list(zip(points, self.coordinates[len(vectors) - len(points) :], strict=True))
        self.first_record: tuple[Tensor | None, Floats] | None = None  # and its inner products with the vectors
        self.last_record: tuple[Floats, Tensor] | None = None  # the combination of rows that was written to it
        self.under_way: dict[bytes, Tensor] = {}  # rescaled distances, by the combination of rows
        self.fetched: dict[bytes, Floats] = {}

    def fetch(self) -> None:
        """Wait once for all that is under way."""
        results = torch.stack(list(self.under_way.values())).cpu().numpy()
        self.fetched |= zip(self.under_way, map(mirrored, results), strict=True)
        self.under_way = {}

    def rows(self, matrix: Tensor, combination: Floats) -> Rows:
        """View a finite matrix that equals `combination @ vectors`."""
        plain = Rows.of(matrix, checked=True)
        return _SpannedRows(plain._input, plain._take, span=self, combination=combination)


@dataclass(frozen=True, kw_only=True)
class _SpannedRows(Rows):
    span: Span
    combination: Floats

    def distances(self, column_scales: Tensor | None = None) -> Floats:
        return self._on_host().distances() if column_scales is None else super().distances(column_scales)

    def rescaled_distances(self, column_scales_for: Callable[[Tensor], Tensor]) -> Floats:
        if (key := self._shares().tobytes()) not in self.span.fetched:
            (rows, scales), column_scales = self._unscaled(), column_scales_for(self.variances())
            parts = [each.distances_on_device(scales, column_scales[at]) for at, each in rows._blocks(torch.float64)]
            self.span.under_way[key] = torch.stack(parts).sum(dim=0)
            raise NotFetched
        return self.span.fetched[key]

    def gram(self, centre: int | None = None) -> Floats:
        return self._on_host().gram(centre)

    def distances_to_row(self, index: int) -> Floats:
        return self._on_host().distances_to_row(index)

    def distances_to(self, point: Tensor | None) -> Floats:
        for known, coordinates in [(None, None), *self.span.points]:
            if point is known:
                return self._on_host().distances_to(coordinates)
        return super().distances_to(point)

    @one_blas_thread
    def changes(self, columns: Tensor, record: Tensor | None, places: Indices) -> tuple[Floats, Tensor]:
        span, shares = self.span, self._shares()
        if span.last_record and span.last_record[1] is record and np.array_equal(span.last_record[0], shares):
            return np.zeros((len(self), len(self))), record
        sample, at = self.columns(columns), self._on_device(places)
        grown = self._grown(record, sample, places)
        if span.first_record is None or span.first_record[0] is not record:
            both = torch.cat([span.vectors.columns(columns), grown[at]]).double()
            span.first_record = record, (both @ both.T).cpu().numpy()
        differences = np.hstack([shares, -np.eye(len(self))])
        products = differences @ span.first_record[1] @ differences.T
        np.fill_diagonal(products, np.maximum(products.diagonal(), 0))
        span.last_record = shares, grown.index_copy(0, at, sample)
        return products, span.last_record[1]

    @one_blas_thread
    def _shares(self) -> Floats:
        """How much of each vector is in each of these rows."""
        taken = self.combination[self._take]
        return taken if self._mix is None else self._mix @ taken

    def _on_host(self) -> Rows:
        return Rows.of(self.span.coordinates, checked=True).mixed(self._shares())


@one_blas_thread
def _coordinates(products: Floats) -> Tensor:
    """Return short vectors with these inner products. It works on cosines, so that a long one drowns no other."""
    lengths = np.sqrt(products.diagonal())
    scales = np.where(lengths > 0, lengths, 1)
    values, directions = np.linalg.eigh(products / np.outer(scales, scales))
    return torch.from_numpy(np.ascontiguousarray(lengths[:, None] * directions * np.sqrt(np.maximum(values, 0))))
