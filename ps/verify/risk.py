"""How likely a result is to be audited. A lie does harm by its length, so the chance grows steeply with that."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

POWER = 4  # a result that is c times as long as usual is audited c ** POWER times as often
ALARMING = 4.0  # times the usual length. Such a result could wreck the model, so it is checked before it is used
MEMORY = 30  # lengths, two thirds of which are at most the usual one


class UsualLengths:
    """It learns only from results that were drawn whatever their length, and have passed. So no liar can raise it."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self._usual: dict[tuple[str, str], float] = {}

    def learn(self, op: str, lengths: Mapping[str, float]) -> None:
        for name, length in lengths.items():
            recent = self._recent[op, name]
            recent.append(length)
            self._usual[op, name] = sorted(recent)[len(recent) * 2 // 3]

    def knows(self, op: str) -> bool:
        return any(known == op for known, _ in self._usual)

    def times_usual(self, op: str, lengths: Mapping[str, float]) -> float:
        """Return it for the tensor that stands out most, and at least 1."""
        times = 1.0
        for name, length in lengths.items():
            usual = self._usual.get((op, name), 0.0)
            if not length <= times * usual:
                times = length / usual if usual else math.inf
        return times


def chance_of_audit(least: float, times_usual: float, whatever_its_length: float = 0.0) -> float:
    return 1.0 if times_usual >= ALARMING else max(whatever_its_length, least * times_usual**POWER)
