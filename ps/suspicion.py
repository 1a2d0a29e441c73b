"""One round's evidence against each worker, from 0 to 1."""

import numpy as np

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.rows import Rows
from quorumsgd.ps.replies import Gathered


def evidence(gathered: Gathered, result: Aggregate) -> dict[int, float]:
    ranks = gathered.ranks
    rows = Rows.of(gathered.matrices["row"], ranks, checked=True)
    return dict(zip(ranks.tolist(), np.zeros(len(rows)).tolist(), strict=True))
