"""How long workers take to reply, and which of them hold the others up."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Mapping

TIMES_THE_MEDIAN, LEAST_SECONDS_MORE = 4, 0.05  # a reply is slow if it is beyond both
STRIKES, WINDOW = 3, 10  # a worker is slow if so many of its last replies are
BINS_PER_E = 100  # so that a median from the bins is right to half a percent


class Pace:
    def __init__(self) -> None:
        self._strikes: dict[int, deque[bool]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._slow: set[int] = set()

    def newly_slow(self, seconds: Mapping[int, float], past_grace: Collection[int] = ()) -> dict[int, str]:
        """Take one round's times, and say why for each worker whose slow spell begins with it."""
        typical = statistics.median_low(seconds.values()) if seconds else 0
        limit = slow_beyond(typical)
        newly = {}
        for rank in sorted({*seconds, *past_grace}):
            strikes = self._strikes[rank]
            strikes.append(rank in past_grace or seconds[rank] > limit)
            if not any(strikes):
                self._slow.discard(rank)
            elif strikes[-1] and sum(strikes) >= STRIKES and rank not in self._slow:
                self._slow.add(rank)
                took = "longer than grace allows" if rank in past_grace else f"{seconds[rank]:.3g} seconds"
                newly[rank] = f"it takes {took}, and the median reply {typical:.3g} seconds"
        return newly


def slow_beyond(typical: float) -> float:
    return max(TIMES_THE_MEDIAN * typical, typical + LEAST_SECONDS_MORE)


def add_time(histogram: dict[str, int], seconds: float) -> None:
    """The histogram stays small however long the run, and JSON can hold it."""
    key = str(round(math.log(max(seconds, 1e-6)) * BINS_PER_E))
    histogram[key] = histogram.get(key, 0) + 1


def median_time(histogram: Mapping[str, int]) -> float | None:
    bins = sorted((int(key), count) for key, count in list(histogram.items()))
    left = sum(count for _, count in bins) / 2
    for key, count in bins:
        if (left := left - count) <= 0:
            return float(f"{math.exp(key / BINS_PER_E):.3g}")
    return None
