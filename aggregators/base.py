"""What a rule and a pre-aggregator are, and the small steps that several of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows, Slices
from quorumsgd.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Bound:
    """The least number of rows, as `per_f` times f plus `extra`."""

    per_f: int
    extra: int

    def __str__(self) -> str:
        multiple = {0: "", 1: "f + "}.get(self.per_f, f"{self.per_f}f + ")
        return f"{multiple}{self.extra}"


class LossAfter(Protocol):
    def __call__(self, vector: Tensor, samples: int | None = None) -> float:
        """Return the validation loss after a step along the vector: on all samples, or on so many of this step's."""


@dataclass(frozen=True)
class Context:
    """What a stage may use besides the rows."""

    seed: int = 0
    state: Mapping[str, Tensor] = field(default_factory=dict)  # what the rule returned as its state last time
    root: Tensor | None = None  # the server's own gradient, for a rule that has a `root_size`
    ranks: Indices | None = None  # the worker behind each row; unset, it is the row's number
    slices: Slices | None = None  # who holds the rows' other columns
    step: int = 1
    sizes: Floats | None = None  # by rank, where a mean is to weigh the rows by them
    # These are there only where a row is an update of one whole model.
    layers: Mapping[str, slice] | None = None  # the columns of each trained parameter
    shapes: Mapping[str, Shape] | None = None  # of those parameters, where they are known
    embeddings: frozenset[str] = frozenset()  # those of them that are tables, of which a batch reads a few rows
    parameters: Callable[[], Tensor] | None = None  # returns a flat copy of them
    step_size: float = 1.0  # the factor by which the result is subtracted from them
    loss_after: LossAfter | None = None

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def shares(self, count: int) -> Floats:
        """Return each row's share of a plain mean."""
        sizes = np.ones(count) if self.sizes is None else self.sizes[self.ranks]
        return np.asarray(sizes / sizes.sum())


@dataclass(frozen=True)
class Aggregate:
    vector: Tensor
    weights: Floats | None = None  # each row's share of the vector
    scores: Floats | None = None  # higher is more suspect
    state: Mapping[str, Tensor] = field(default_factory=dict)
    rows: Indices | None = None  # of the matrix, that were usable; a chain sets it
    flagged: Sequence[int] = ()  # workers that the rule leaves out for good, from this call on
    is_by_size: bool = False  # whether the weights follow the workers' sizes, and so are no verdict on them


class Stage:
    """A step of a chain. Its fields are its options; it has no other state and does no I/O."""

    bound: ClassVar[Bound] = Bound(2, 1)
    needs: frozenset[str] = frozenset()  # which of the context's `layers`, `parameters` and `loss_after` it must have
    keeps_state: bool = False
    follows_workers: bool = False  # whether its state is about each worker

    def min_rows(self, f: int) -> int:
        return self.bound.per_f * f + self.bound.extra

    def check(self, n: int, f: int) -> None:
        """Raise an InputError if the options do not suit n rows."""


class Rule(Stage, ABC):
    kind: ClassVar[str] = "rule"
    drops_any_number: ClassVar[bool] = False  # of non-finite rows; otherwise more than f are an error
    needs_every_round: ClassVar[bool] = False  # whether it compares a worker's row with that of the step before
    state_has_columns: ClassVar[bool] = False  # whether its state has a number for each column
    unsliceable: ClassVar[str | None] = None  # why processes that each hold some of the columns cannot apply it
    is_plain_mean: ClassVar[bool] = False  # whether it averages all rows alike, and so resists no attack
    picks_by_krum_score: ClassVar[bool] = False  # whether it prefers the rows with the nearest neighbours

    @abstractmethod
    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate: ...


class PreAggregator(Stage, ABC):
    kind: ClassVar[str] = "pre-aggregator"
    keeps_order: ClassVar[bool] = True  # whether each row that leaves still stands for the same worker

    def rows_out(self, n: int) -> int:
        return n

    def rows_in(self, wanted: int) -> int:
        """The fewest rows from which `wanted` rows come out."""
        return wanted

    @abstractmethod
    def __call__(self, rows: Rows, f: int, context: Context) -> Floats:
        """Return the matrix that maps the rows to the next stage's rows."""


def lowest(scores: Floats, count: int) -> Indices:
    """Return the indices of the lowest scores along the last axis; a tie goes to the earlier row."""
    return scores.argsort(kind="stable")[..., :count]


def equal_weights(n: int, selected: Indices) -> Floats:
    weights = np.zeros(n)
    weights[selected] = 1 / len(selected)
    return weights


def mean_of(rows: Rows, selected: Indices, scores: Floats | None = None) -> Aggregate:
    weights = equal_weights(len(rows), selected)
    return Aggregate(rows.weighted_sum(weights), weights, scores)


def clipping_factors(norms: Floats, radius: float | Floats) -> Floats:
    return np.divide(radius, norms, out=np.ones_like(norms), where=norms > radius)


def lower_median(values: Floats) -> float:
    """Of an even number of values, return the lower of the middle two, as `torch.median` does."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def slices_of(shapes: Mapping[str, Shape]) -> dict[str, slice]:
    """Return the columns that tensors of these shapes take up, one after the other."""
    layers, start = {}, 0
    for name, shape in shapes.items():
        layers[name] = slice(start, start + math.prod(shape))
        start = layers[name].stop
    return layers


def check_pivot(name: str, pivot: int, n: int) -> None:
    if not -n <= pivot < n:
        raise InputError(f"{name} has pivot {pivot}, but there are {n} rows. Set pivot from {-n} to {n - 1}.")
