"""`weigh_sites: size`: what each reply weighs in a plain mean."""

from collections.abc import Callable

import numpy as np

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.data.survey.claims import capped
from quorumsgd.messages import SAMPLES, Scalar
from quorumsgd.ps.replies import Gathered

Sizes = Callable[[Gathered], Floats]  # by rank


def claimed_sizes(replies: Gathered) -> Floats:
    """No liar weighs more than the largest honest worker of the round."""
    ranks = replies.ranks
    sizes = np.zeros(ranks.max() + 1)
    sizes[ranks] = capped([_claim(replies.values[rank].get(SAMPLES)) for rank in ranks], replies.f)
    return sizes


def _claim(value: Scalar) -> int:
    """A worker that claims nonsense gets the least weight."""
    return value if type(value) is int and value > 0 else 1
