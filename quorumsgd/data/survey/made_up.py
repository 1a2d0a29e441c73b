"""Samples for a server that has none. They have the form of the sites', and serve only to try the model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quorumsgd.data.survey.agreement import Agreement

MADE_UP = 8


def made_up_inputs(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Fractions suit logarithms and probabilities, and 1 is a valid token, index and mask."""
    fractions = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    if np.dtype(dtype) == np.uint8:
        return (255 * fractions).astype(np.uint8)
    return fractions.astype(dtype) if np.dtype(dtype).kind == "f" else np.ones(shape, dtype)


def made_up_targets(shape: Sequence[int], agreement: Agreement, are_whole: bool) -> NDArray[Any]:
    """Classes take turns, and numbers lie one deviation above and below their mean."""
    turns = np.arange(math.prod(shape)).reshape(shape)
    moments = agreement.target_moments
    if moments is not None and not agreement.is_binary:
        signs = np.resize([1, -1], shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        has_columns = tuple(shape[1:]) == (len(moments["mean"]),)
        mean, std = (moments[key] if has_columns else moments[key][0] for key in ("mean", "std"))
        return np.broadcast_to(mean + signs * std, shape).astype(np.int64 if are_whole else np.float32)
    if are_whole:
        return turns % (agreement.classes or 2)
    return (turns % 2 if agreement.is_binary else np.full(shape, 0.5)).astype(np.float32)
