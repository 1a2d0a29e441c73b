"""The mix of classes that the guarded model learns, from the sites' class counts, of which f may be false."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.float64]  # a row for each site, and a column for each class

MOST_CLASSES_PAIRED = 1024  # of more, an even sample stands for all
CHANCE_DEVIATIONS = 5  # by how much a site's mix may differ from the common one by chance


@dataclass(frozen=True)
class ClassPrior:
    shares: tuple[float, ...]  # of each class; all are above 0, and they sum to 1
    apart: float  # the share of the pairs of classes that no more than f sites hold together

    def description(self) -> dict[str, Any]:
        return {"shares": list(self.shares), "apart": self.apart}

    @classmethod
    def from_description(cls, told: Any, classes: int) -> "ClassPrior":
        """Raise a ValueError unless a peer has described a prior over so many classes."""
        match told:
            case {"shares": [*shares], "apart": float(apart)} if len(shares) == classes and 0 <= apart <= 1:
                if all(isinstance(share, float) and share > 0 for share in shares) and math.isclose(sum(shares), 1):
                    return cls(tuple(shares), apart)
        raise ValueError(f"it is no prior over {classes} classes")


def class_counts(labels: NDArray[np.int64], classes: int) -> list[int]:
    """Return what an honest site claims."""
    return list(map(int, np.bincount(labels, minlength=classes)))


def agreed_prior(claimed: ArrayLike, f: int) -> ClassPrior | None:
    """Return the flattest prior that f false claims leave possible, or None where a prior would gain nothing.

    `claimed` has a row for each site that has answered, with a finite count of 0 or more for each class.
    """
    counts = np.asarray(claimed, np.float64)
    if not 0 < f < len(counts):
        return None
    counts = _without_giants(counts, f)
    if _are_alike(counts):
        return None
    most = counts.sum(axis=0)
    least = np.sort(counts, axis=0)[:-f].sum(axis=0)
    plausible = np.clip(most.mean() / 2, least, most) + 1
    shares = plausible / plausible.sum()
    apart = round(_share_apart(counts > 0, shares, f), 6)  # so that every host gets the same bits
    return ClassPrior(tuple(shares.tolist()), apart) if apart < 1 else None


def _without_giants(counts: Counts, f: int) -> Counts:
    """Scale the f largest sites down to the size of the next."""
    sizes = counts.sum(axis=1, keepdims=True)
    largest = np.sort(sizes, axis=0)[-f - 1]
    return np.asarray(counts * np.minimum(1, largest / np.maximum(sizes, 1)))


def _are_alike(counts: Counts) -> bool:
    """Whether each site's counts could be a draw from one mix, by Pearson's chi-squared."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if min(counts.shape) < 2:
        return True
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return bool(chi_squared <= (math.sqrt(freedom) + CHANCE_DEVIATIONS / math.sqrt(2)) ** 2)


def _share_apart(held: NDArray[np.bool_], shares: NDArray[np.float64], f: int) -> float:
    sample = slice(None, None, math.ceil(len(shares) / MOST_CLASSES_PAIRED))
    holders = held[:, sample].astype(np.float32)
    is_apart = holders.T @ holders <= f
    pairs = np.triu(np.outer(shares[sample], shares[sample]), 1)
    return float(pairs[is_apart].sum() / pairs.sum())
