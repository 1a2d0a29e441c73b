"""Tells a small lie from rounding by adding up a worker's gaps: rounding errors cancel, and a useful lie does not."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quorumsgd.messages import Tensors
from quorumsgd.ps.verify.claim import Claim, Mismatch

SKETCH_SIZE = 1021  # a prime, so that the rows of a layer do not fall on each other
MEMORY = 64  # audits over which the direction of a worker's gaps fades
LEAD_IN = 3  # audits before a drift shows, in which the lies may have begun

# Scores. Gaps that are as likely to point one way as the other reach a score s with a chance below exp(-s² / 2).
SUSPECT, ON_TRIAL, GUILTY = 1.6, 3.0, 4.0

CONTROLS = 6  # jitters that a trial compares a worker with
CONTROL_MARGIN = 1.5
AUDITS_TO_BAN, AUDITS_TO_CLEAR, LONGEST_TRIAL = 6, 16, 128


class Sketcher:
    """Folds tensors into a few numbers, with secret signs. That keeps lengths and angles to within a few percent."""

    def __init__(self, secret: random.Random) -> None:
        self._secret = secret
        self._signs: dict[tuple[str, int], Tensor] = {}

    def __call__(self, tensors: Tensors, scales: dict[str, float]) -> Tensor:
        """Sketch the tensors together, each as a share of its scale."""
        sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64)
        for name, scale in scales.items():
            signed = tensors[name] * self._signs_for(name, tensors[name])
            padded = torch.nn.functional.pad(signed, (0, -len(signed) % SKETCH_SIZE))
            sketch += padded.view(-1, SKETCH_SIZE).sum(dim=0).cpu() / scale
        return sketch

    def _signs_for(self, name: str, tensor: Tensor) -> Tensor:
        key = name, len(tensor)
        if key not in self._signs:
            generator = torch.Generator().manual_seed(self._secret.getrandbits(63))
            bits = torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8)
            self._signs.setdefault(key, (2 * bits - 1).to(tensor.device))  # another thread may have been first
        return self._signs[key]


@dataclass
class Trial:
    """Holds a worker's drift against that which rounding each weight the same way in every step would give."""

    seeds: list[int]  # of the jitters
    audits: int = 0
    pushed: float = 0.0
    controls: Tensor = field(default_factory=lambda: torch.zeros(CONTROLS, SKETCH_SIZE, dtype=torch.float64))
    squares: float = 0.0  # of all controls' lengths

    def add(self, push: float, controls: Sequence[Tensor]) -> None:
        finite = torch.stack(list(controls)).nan_to_num(0, 0, 0)
        self.audits += 1
        self.pushed += push
        self.controls += finite
        self.squares += float(finite.square().sum())

    @property
    def drift(self) -> float:
        return self.pushed / self.audits

    @property
    def most_explained(self) -> float:
        """The longest mean of a jitter's gaps. It holds noise too, which falls with each audit."""
        return CONTROL_MARGIN * float(self.controls.norm(dim=1).max()) / self.audits

    @property
    def surely_explained(self) -> float:
        """The part that a jitter's gaps have in common, from the mean product of two different ones."""
        products = float(self.controls.square().sum()) - self.squares
        pairs = CONTROLS * self.audits * (self.audits - 1)
        return CONTROL_MARGIN * math.sqrt(max(0.0, products / pairs))


@dataclass
class Trend:
    """One worker's gaps. A gap's push is its part along those before it, so chance is as likely to lower it.

    The sums are those of Page's CUSUM test: they start afresh whenever the pushes have fallen back to the allowed.
    """

    direction: Tensor = field(default_factory=lambda: torch.zeros(SKETCH_SIZE, dtype=torch.float64))
    excess: float = 0.0
    squares: float = 0.0
    score: float = 0.0
    since: int = 0
    trial: Trial | None = None
    recent: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=4 * MEMORY))  # steps and checksums

    def add(self, step: int, gap: Tensor, allowed: float) -> float | None:
        """Return the push, or None for a gap that says nothing new, as when a rollback repeats a step."""
        seen = step, float(gap.sum())
        if seen in self.recent or not math.isfinite(seen[1]):
            return None
        self.recent.append(seen)
        push = float(gap @ torch.nn.functional.normalize(self.direction, dim=0))
        self.direction = self.direction * (1 - 1 / MEMORY) + gap
        if self.excess == 0:
            self.since = min(earlier for earlier, _ in list(self.recent)[-1 - LEAD_IN :])
        self.since = min(self.since, step)
        self.excess += push - allowed
        self.squares += (push - allowed) ** 2
        if self.excess > 0:
            self.score = self.excess / math.sqrt(self.squares)
        else:
            self.start_afresh()
        return push

    def start_afresh(self) -> None:
        self.excess, self.squares, self.score, self.trial = 0.0, 0.0, 0.0, None


@dataclass
class Drift:
    """It takes the sketches of gaps, as shares of the honest result's length."""

    allowed: float  # the mean push that needs no trial
    secret: random.Random
    _measured: dict[int, Trend] = field(default_factory=dict)  # by worker, against the server's own results
    _reported: dict[int, Trend] = field(default_factory=dict)  # against peers', which are no evidence

    def is_suspect(self, worker: int) -> bool:
        return worker in self._measured and self._measured[worker].score >= SUSPECT

    def calls_for_dispute(self, claim: Claim, gap: Tensor) -> bool:
        """Note the gap to a peer's result, and return whether such gaps have begun to add up."""
        trend = self._reported.setdefault(claim.worker, Trend())
        trend.add(claim.task.step, gap, self.allowed)
        return trend.score >= SUSPECT

    def mismatch(self, claim: Claim, gap: Tensor, control: Callable[[int], Tensor]) -> Mismatch | None:
        """Note the gap to the server's result. `control` gives the gap that the jitter of some seed would leave."""
        trend = self._measured.setdefault(claim.worker, Trend())
        push = trend.add(claim.task.step, gap, self.allowed)
        if push is None:
            return None
        trial = trend.trial
        if trial is None:
            if trend.score >= ON_TRIAL:  # it begins with the next gap, since this one was picked for its size
                trend.trial = Trial([self.secret.getrandbits(63) for _ in range(CONTROLS)])
            return None
        trial.add(push, [control(seed) for seed in trial.seeds])
        explained = max(self.allowed, trial.most_explained)
        if trial.audits >= AUDITS_TO_BAN and trend.score >= GUILTY and trial.drift > explained:
            detail = (
                f"since step {trend.since}, its results differ from the server's in one direction, "
                f"by {trial.drift:.2%} of their length, and rounding explains {explained:.2%}"
            )
            return Mismatch(detail, trend.since)
        if trial.audits >= AUDITS_TO_CLEAR:
            self._clear_if_explained(trend, trial)
        return None

    def _clear_if_explained(self, trend: Trend, trial: Trial) -> None:
        """What rounding explains is the job's, so no other worker need be tried for as much."""
        explained = trial.surely_explained if trial.audits < LONGEST_TRIAL else trial.most_explained
        if trial.drift <= max(self.allowed, explained):
            self.allowed = max(self.allowed, explained)
            trend.start_afresh()
