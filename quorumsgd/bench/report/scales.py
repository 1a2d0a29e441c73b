"""The range that figures of one quantity share, and the colours of heat maps along it."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from quorumsgd.bench.report.table import Number

# Its lightness only falls, so it reads the same in grey and to the colour-blind.
LIGHT_TO_DARK = colormaps["OrRd"]
DARKEST = 0.95
WIDEST_LINEAR = 100  # the ratio of the ends of a range; a wider one is logarithmic
FARTHEST = 1000  # times the median; a run that blows up must not squeeze all others into a line


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    is_log: bool = False
    is_cut: bool = False  # whether some values lie outside

    @classmethod
    def of(cls, values: Iterable[float | None], is_percent: bool = False, floor: float | None = None) -> "Span":
        known = [value for value in values if value is not None and math.isfinite(value)]
        if not known:
            return cls(0, 100 if is_percent else 1)
        least, most = min(known), max(known)
        if is_percent:
            return cls(least, most)
        typical = statistics.median_low(known)
        high = min(most, FARTHEST * typical) if typical > 0 and floor is None else most
        low = max(least, floor) if floor is not None and floor < high else least
        is_log = floor is None and low > 0 and high > WIDEST_LINEAR * low
        return cls(low, high, is_log, is_cut=(low, high) != (least, most))

    def place(self, value: float) -> float:
        """Return where a value lies, from 0 at the low end to 1 at the high end."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5

    def ticks(self) -> list[float]:
        """Return a few round values within the range."""
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / 5)]]
        round_values = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(self.low, self.high)
        inside = [float(value) for value in round_values if self.low <= value <= self.high]
        return inside if inside and self.high > self.low else [self.low]


PERCENT = Span(0, 100)


@dataclass(frozen=True)
class Shades:
    """Colours for a table's numbers: the darker, the worse."""

    span: Span
    sign: int  # 1 if higher is better
    label: str

    def colours(self, number: Number) -> tuple[str, str]:
        """Return the background and the text's colour."""
        if number.value is not None:
            badness = self._badness(self.span.place(number.value))
        elif number.absent == "diverged":
            badness = 1
        else:
            return "#e4e4e4", "#444444"
        return _shade(badness), "#ffffff" if badness > 0.72 else "#111111"

    def gradient(self) -> list[str]:
        """Return the colours of the bar, from the low end to the high end."""
        return [_shade(self._badness(step / 16)) for step in range(17)]

    def ticks(self) -> dict[float, str]:
        """Return the bar's labels by their places, from 0 to 1."""
        return {self.span.place(value): f"{value:.6g}" for value in self.span.ticks()}

    @property
    def legend(self) -> str:
        return f"{self.label} (darker is worse{', log scale' * self.span.is_log})"

    def _badness(self, place: float) -> float:
        if self.span.low == self.span.high:
            return 0
        return 1 - place if self.sign > 0 else place


def _shade(badness: float) -> str:
    return to_hex(LIGHT_TO_DARK(DARKEST * badness))
