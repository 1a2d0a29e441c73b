"""Finds the ranks whose gradients keep opposing the others', from the signs of a sample of their numbers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Signs = NDArray[np.float32]  # a row for each rank

TELLING_DEVIATIONS = 2  # by which the rest must agree more than chance
CLEAR_AGREEMENT = 0.1  # the share of the signs that agree, less that of those that do not
LEAST_LIKENESS = 0.5  # how well they must agree with each other, beside how well each does with its own last step


class Dissent(NamedTuple):
    is_least: Flags  # the f ranks that agree least; where all draw from the same data, each is so in f of n steps
    is_against: Flags  # those of them that point away from the rest
    is_mirrored: Flags  # those that do so about as clearly as the rest agree, as under a wrong sign


def dissent(signs: Signs, last_signs: Signs, f: int) -> Dissent | None:
    """Return None if the step does not tell, since the rest do not agree either."""
    n = len(signs)
    is_common = 2 * np.count_nonzero(signs, axis=0) > n  # an expert or a row that few use is no evidence
    common = signs[:, is_common].astype(np.float64)
    agreements = common @ common.sum(axis=0) - np.count_nonzero(common, axis=1)
    is_least = np.isin(np.arange(n), agreements.argsort(kind="stable")[:f])
    votes, voters = common[~is_least].sum(axis=0), np.count_nonzero(common[~is_least], axis=0)
    net_agreeing, pairs = (votes @ votes - voters.sum()) / 2, voters @ (voters - 1) / 2
    if net_agreeing <= TELLING_DEVIATIONS * math.sqrt(pairs):
        return None
    if last_signs.shape == signs.shape:
        lasting = (signs * last_signs)[~is_least][:, is_common]
        if net_agreeing / pairs < LEAST_LIKENESS * lasting.sum() / max(1, np.count_nonzero(lasting)):
            return None  # each rank has data of its own kind, so to differ is no fault
    with_the_rest, among_the_rest = common @ votes / voters.sum(), net_agreeing / pairs
    is_mirrored = (with_the_rest < -among_the_rest / 2) & (among_the_rest > CLEAR_AGREEMENT)
    return Dissent(is_least, is_least & (with_the_rest < 0), is_least & is_mirrored)
