"""All that a site tells the server of its data. It may be a lie, so every part of it is checked and bounded."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from quorumsgd.data.target_moments import MOST_COLUMNS

LARGEST = 3.5e38  # above all that float32 holds
MOST_SAMPLES, MOST_CLASSES = 10**15, 1 << 20
QUANTILES = (np.arange(21) + 0.5) / 21

Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Tally = Annotated[int, Field(ge=0, le=MOST_SAMPLES)]
Word = Annotated[str, Field(max_length=1000)]
Name = Annotated[int, Field(ge=-(2**63), lt=2**63)] | Number | Word  # of a class or a category


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class Spread(Strict):
    """Of the numbers in one column."""

    known: Annotated[float, Field(gt=0, le=1)]  # the share of the rows that have one
    mean: Number
    std: Annotated[float, Field(ge=0, le=LARGEST)]
    quantiles: Annotated[list[Number], Field(max_length=len(QUANTILES))] = []  # only where medians fill the gaps


class Summary(Strict):
    samples: Annotated[Tally, Field(ge=1)] | None  # for training; None for a stream
    labels: Annotated[list[tuple[Name, Tally]], Field(max_length=MOST_CLASSES)] | None = None  # None: not classes
    spellings: dict[Word, Word] = {}
    targets: Annotated[list[Spread | None], Field(max_length=MOST_COLUMNS)] = []  # where they are numbers
    is_binary: bool = False  # whether every target is 0 or 1
    columns: dict[Word, Spread | list[Name] | None] = {}  # a table's: numbers, categories, or all empty
    ignored: list[Word] = []  # the columns of `data.ignore` that it has
    form: Annotated[str, Field(max_length=10_000)] = ""  # of a sample, as far as all sites must share it
    shape: Annotated[list[Annotated[int, Field(ge=0, le=1 << 31)]], Field(max_length=256)] = []  # and as it may differ
    extremes: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = None  # of pixels of over 8 bits
    has_tests: bool = False


def spread_of(values: NDArray[Any], with_quantiles: bool = False) -> Spread | None:
    """A NaN stands for no value."""
    known = values[np.isfinite(values)].astype(np.float64)
    if not len(known):
        return None
    share = len(known) / len(values)
    quantiles = np.quantile(known, QUANTILES, method="inverted_cdf").tolist() if with_quantiles else []
    if not np.ptp(known):  # a sum would round, and the column would then seem to vary
        return Spread(known=share, mean=float(known[0]), std=0.0, quantiles=quantiles)
    return Spread(known=share, mean=float(known.mean()), std=float(known.std()), quantiles=quantiles)


def target_facts(targets: NDArray[Any] | None) -> dict[str, Any]:
    """Return a summary's part on numeric targets, which have a row for each sample."""
    if targets is None:
        return {}
    return {"targets": [spread_of(column) for column in targets.T], "is_binary": bool(np.isin(targets, (0, 1)).all())}


def tallied(names: Sequence[Name], trained: NDArray[Any]) -> list[tuple[Name, int]]:
    """Return each class with the number of its training samples, which are given by their places among the names."""
    return list(zip(names, np.bincount(trained, minlength=len(names)).tolist(), strict=True))


def tallied_numbers(everywhere: NDArray[Any], trained: NDArray[Any]) -> list[tuple[Name, int]]:
    """For labels that stand for themselves. A negative number is no class."""
    names = np.unique(everywhere)
    claims = tallied(names.tolist(), np.searchsorted(names, trained.ravel()))
    return [(name, count) for name, count in claims if isinstance(name, str) or name >= 0]


def in_order_of_classes(names: Iterable[Name]) -> list[Name]:
    whole = (int(name) if isinstance(name, float) and name.is_integer() else name for name in names)
    return sorted(set(whole), key=lambda name: (isinstance(name, str), name))
