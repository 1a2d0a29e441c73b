"""Makes one value of the sites' claims, of which f may be false.

With f = 0 the result is that of the pooled samples. No rule can tell a liar from an unusual site, so each takes an
unusual claim as far as that cannot harm the others.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quorumsgd.data.survey.agreement import Disagreement
from quorumsgd.data.survey.summary import Name, Spread

Claim = TypeVar("Claim", bound=Hashable)

WIDEST = 4  # how many times f sites may widen the deviation that the others have
PLAUSIBLE = 10  # how many times as many samples or names a site may have as the largest that is surely no liar
ALWAYS_PLAUSIBLE_NAMES = 50


class Scale(NamedTuple):
    mean: float
    std: float
    far: list[int]  # the ranks that it leaves out
    std_of_all: float  # with those


def minority(f: int, sites: int) -> int:
    """A site that says nothing counts as one of the f."""
    return min(f, (sites - 1) // 2)


def capped(sizes: ArrayLike, f: int, times: float = 1) -> NDArray[np.float64]:
    """Cut the f largest down to so many times the next, which is at most an honest site's."""
    claimed = np.asarray(sizes, np.float64)
    next_largest = np.sort(claimed)[-1 - min(f, len(claimed) - 1)]
    return np.asarray(np.minimum(claimed, times * next_largest))


def common_claim(claims: Mapping[int, Claim], f: int, conflict: Callable[[int, int], str]) -> Claim:
    """Return what all but f sites claim. If there is no such thing, `conflict` words it for two sites that differ."""
    claim, count = Counter(claims.values()).most_common(1)[0]
    if len(claims) - count > minority(f, len(claims)):
        holder = next(rank for rank in claims if claims[rank] == claim)
        other = next(rank for rank in claims if claims[rank] != claim)
        raise Disagreement(f"data: {conflict(holder, other)}")
    return claim


def most_names(lengths: Collection[int], f: int) -> int:
    return max(ALWAYS_PLAUSIBLE_NAMES, int(capped(list(lengths), f, PLAUSIBLE).max()))


def all_names(lists: Collection[Sequence[Name]], f: int) -> set[Name]:
    """Join the sites' classes or categories. A list of absurd length adds nothing."""
    if not lists:
        return set()
    limit = most_names([len(names) for names in lists], f)
    return {name for names in lists if len(names) <= limit for name in names}


def pooled_scale(spreads: Mapping[int, Spread], sizes: Mapping[int, int], f: int) -> Scale:
    """Pool the sites from the most usual on, and stop before one that would widen the deviation too much.

    Where the usual sites have one value only, the first site that differs sets the deviation: any other scale would
    leave the usual ones' values as they are.
    """
    if not spreads:
        return Scale(0.0, 0.0, [], 0.0)
    ranks, f = np.array(list(spreads)), minority(f, len(spreads))
    means, stds = np.array([(spread.mean, spread.std) for spread in spreads.values()]).T
    centre = np.median(means)
    distances = np.hypot(means - centre, stds)
    order = np.argsort(distances, kind="stable")
    weights = _weights(spreads, sizes, f)[order]

    # Entry i of these is of the i + 1 most usual sites together.
    shifts = np.cumsum(weights * (means - centre)[order]) / np.cumsum(weights)
    squares = np.cumsum(weights * distances[order] ** 2) / np.cumsum(weights)
    deviations = np.sqrt(np.maximum(squares - shifts**2, 0))

    last = len(ranks) - f - 1
    while last + 1 < len(ranks) and not deviations[last]:
        last += 1
    limit = WIDEST * deviations[last]
    while last + 1 < len(ranks) and deviations[last + 1] <= limit:
        last += 1
    far = sorted(ranks[order][last + 1 :].tolist())
    return Scale(float(centre + shifts[last]), float(deviations[last]), far, float(deviations[-1]))


def pooled_extremes(claims: Sequence[Sequence[float]], f: int) -> list[float] | None:
    """Return the least and the greatest value of all sites, as far as those are within reach of all but f sites'."""
    if not claims:
        return None
    lows, highs = sorted(map(min, claims)), sorted(map(max, claims), reverse=True)
    low, high = lows[minority(f, len(claims))], highs[minority(f, len(claims))]
    reach = (WIDEST - 1) * (high - low or abs(high) or 1)
    return [max(lows[0], low - reach), min(highs[0], high + reach)]


def pooled_median(spreads: Mapping[int, Spread], sizes: Mapping[int, int], f: int, scale: Scale) -> float:
    """Estimate it from the sites' quantiles. A true median lies within one deviation of the mean."""
    told = {rank: spread for rank, spread in spreads.items() if spread.quantiles and rank not in scale.far}
    if not told:
        return scale.mean
    lengths = [len(spread.quantiles) for spread in told.values()]
    values = np.concatenate([spread.quantiles for spread in told.values()])
    weights = np.repeat(_weights(told, sizes, minority(f, len(told))) / lengths, lengths)
    order = np.argsort(values)
    median = values[order][np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)]
    return float(np.clip(median, scale.mean - scale.std, scale.mean + scale.std))


def _weights(spreads: Mapping[int, Spread], sizes: Mapping[int, int], f: int) -> NDArray[np.float64]:
    return capped([max(1, sizes[rank] * spread.known) for rank, spread in spreads.items()], f)
