"""What the readers of the user's files share: where test samples come from, and a path for each worker."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from quorumsgd.data.samples import Indices
from quorumsgd.errors import InputError

Fraction = Annotated[float, Field(gt=0, lt=1)]


def hold_out(count: int, fraction: float, source: Path) -> tuple[Indices, Indices]:
    """Choose training and test samples, the same for every seed so that runs can be compared."""
    if count < 2:
        raise InputError(f"data: {source} has {count} samples, too few to train and test on. Add some.")
    order, tested = np.random.default_rng(0).permutation(count), min(count - 1, max(1, round(fraction * count)))
    return np.sort(order[tested:]), np.sort(order[:tested])


def names_rank(path: Path) -> bool:
    return "{rank}" in str(path)


def is_private(path: Path, private: bool, test: Path | None) -> bool:
    if private or names_rank(path):
        return True
    if test is not None and names_rank(test):
        raise InputError(
            "data: test names a file for each site, but all share the training data. "
            "Put {rank} in the path of that too, or name one test file."
        )
    return False


def path_of(path: Path, rank: int) -> Path:
    return Path(str(path).replace("{rank}", str(rank)))
