"""The mean and the standard deviation of a regression's targets."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from quorumsgd.data.samples import Labelled, Moments, Samples, all_targets
from quorumsgd.data.user_fingerprint import sampled_rows

MOST_COLUMNS = 64  # wider targets, such as images, share one mean and one deviation
MOST_NUMBERS = 1 << 22


def target_moments(samples: Samples) -> Moments | None:
    """A NaN stands for no target."""
    targets = target_columns(samples)
    if targets is None:
        return None
    values = np.ma.masked_invalid(targets)
    return moments_of(values.mean(axis=0).filled(0), values.std(axis=0).filled(0))


def target_columns(samples: Samples) -> NDArray[np.float64] | None:
    """Return all targets where those are at hand, and else some."""
    if not len(samples):
        return None
    parts, columns = list[np.ndarray](), 1
    for rows in [None] if isinstance(samples, Labelled) else sampled_rows(len(samples)):
        if (targets := all_targets(samples, rows)) is None or targets.is_complex():
            return None
        parts.append(targets.detach().double().numpy())
        if sum(part.size for part in parts) > MOST_NUMBERS:
            break
    if len({part.shape[1:] for part in parts}) == 1 and parts[0].ndim == 2 and parts[0].shape[1] <= MOST_COLUMNS:
        columns = parts[0].shape[1]
    return np.concatenate([part.reshape(-1, columns) for part in parts])


def moments_of(means: Iterable[float], deviations: Iterable[float]) -> Moments:
    return {"mean": [_rounded(mean) for mean in means], "std": [_rounded(std) or 1.0 for std in deviations]}


def _rounded(value: float) -> float:
    """All hosts must come to the same number."""
    return float(f"{value:.6g}")
