import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quorumsgd.aggregators.base import Aggregate, Context, Rule, mean_of
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.errors import InputError
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count


def check_subsets(name: str, n: int, f: int, most: int, each: int = 1) -> None:
    if math.comb(n, f) * each > most:
        raise InputError(
            f"{name} is exact, and {n} rows with f={f} take more work than max_subsets={most:,} allows.\n"
            "Use caf or multi_krum, which serve at any size, or raise max_subsets."
        )


@RULES.register("mda", "brute")
@dataclass(frozen=True, kw_only=True)
class MinimumDiameterAveraging(Rule):
    """The mean of the subset of n - f updates with the smallest diameter, which is its largest pairwise distance.

    The search is exact. The rule refuses an n and f that give more than `max_subsets` subsets.

    Cost: the distances, a search of 2^f branches and a weighted sum.
    Source: El Mhamdi et al. 2018, [The Hidden Vulnerability of Distributed Learning in
    Byzantium](https://arxiv.org/abs/1802.07927).
    """

    max_subsets: Count = 1_000_000

    def check(self, n: int, f: int) -> None:
        check_subsets("mda", n, f, self.max_subsets)

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        _, selected = min(_candidates(rows.distances(), np.arange(len(rows)), len(rows) - f))
        return mean_of(rows, np.array(selected))


def _candidates(distances: Floats, pool: Indices, size: int) -> Iterator[tuple[float, list[int]]]:
    """Yield subsets of the pool with a bound on their diameter, the first of the narrowest among them."""
    within = distances[pool][:, pool]
    yield within.max(), pool[:size].tolist()
    if len(pool) > size:  # a narrower subset lacks one end of the widest pair
        for end in divmod(int(within.argmax()), len(pool)):
            yield from _candidates(distances, np.delete(pool, end), size)
