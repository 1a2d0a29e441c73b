"""What a site reports of the models, and how those reports decide between the plain and the guarded one."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Final, Literal, NamedTuple

import numpy as np
from pydantic import Field, StringConstraints

from quorumsgd.compute.evaluate import Marks, Scores
from quorumsgd.config.values import Section

GUARDED: Final = "guarded"
PLAIN: Final = "plain"
LOSS = "test_loss"
VETO_MARGIN, GAIN_MARGIN = 0.1, 0.02  # as shares of what the guarded model falls short of a perfect score
LEAST_SHORTFALL = 0.05  # of a score that goes up to 1, so that a near-perfect one does not make a trifle a veto
LEAST_CLASS_LOSS = 0.1  # likewise
FALSE_ALARMS = 0.25  # the chance that noise alone takes any site past its margin, if the truth lies right on it
MOST_FALSE_ALARMS_OF_A_SITE = 0.05
OVERALL_DEVIATIONS = 1.5  # standard errors of the mean over the sites
MOST_SCORES, LARGEST_SCORE = 64, 1e100

Number = Annotated[float, Field(ge=-LARGEST_SCORE, le=LARGEST_SCORE)]
Name = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,100}$")]
Ballot = Literal["veto", "gain", "neutral"]


class Comparison(Section):
    """One score of both models on the same samples."""

    guarded: Number
    plain: Number | None  # None if it is not finite
    noise: Annotated[Number, Field(ge=0)] = 0  # the standard error of their difference
    folds: Annotated[int, Field(ge=0, le=1000)] = 0  # from which that is estimated; with 0 the scores count as exact


class Report(Section):
    """All that a site sends at an evaluation."""

    scores: dict[Literal["guarded", "plain"], Annotated[dict[Name, Number], Field(max_length=MOST_SCORES)]]
    comparisons: Annotated[dict[Name, Comparison], Field(max_length=MOST_SCORES)] = {}


class Criterion(NamedTuple):
    """A score by which the sites vote."""

    name: str
    lower_is_better: bool
    least_shortfall: float = 0

    def harm(self, comparison: Comparison) -> float:
        """How much worse the plain model is."""
        if comparison.plain is None:
            return math.inf
        return (comparison.plain - comparison.guarded) * (1 if self.lower_is_better else -1)

    def shortfall(self, comparison: Comparison) -> float:
        guarded = comparison.guarded
        if self.lower_is_better or guarded > 1:
            return max(abs(guarded), self.least_shortfall)
        return max(1 - guarded, LEAST_SHORTFALL)


class Outcome(NamedTuple):
    ballots: dict[int, Ballot]
    is_worse_overall: bool  # for the sites together, though each alone may have too few samples to tell

    def ranks_with(self, ballot: Ballot) -> list[int]:
        return sorted(rank for rank, own in self.ballots.items() if own == ballot)

    @property
    def is_vetoed(self) -> bool:
        return self.is_worse_overall or "veto" in self.ballots.values()

    @property
    def chosen(self) -> str:
        return PLAIN if "gain" in self.ballots.values() and not self.is_vetoed else GUARDED


@dataclass(frozen=True)
class VoteRules:
    criteria: Sequence[Criterion]
    sites: int
    f: int
    veto_margin: float = VETO_MARGIN

    def compare(self, guarded: Marks, plain: Marks) -> dict[str, Comparison]:
        """A site's part."""
        comparisons = {}
        for name in (criterion.name for criterion in self.criteria if is_usable(guarded.whole.get(criterion.name))):
            pairs = [(one.get(name), other.get(name)) for one, other in zip(guarded.folds, plain.folds, strict=True)]
            differences = [other - one for one, other in pairs if is_usable(one) and is_usable(other)]  # type: ignore[operator]
            score = plain.whole.get(name)
            comparisons[name] = Comparison(
                guarded=guarded.whole[name],
                plain=score if is_usable(score) else None,
                noise=_standard_error(differences),
                folds=max(1, len(differences)) if pairs else 0,
            )
        return comparisons

    def count(self, reports: Mapping[int, Report]) -> Outcome:
        """The server's part."""
        ballots = {rank: self.ballot_of(report) for rank, report in reports.items()}
        return Outcome(ballots, any(self._is_worse_overall(each, reports) for each in self.criteria))

    def ballot_of(self, report: Report) -> Ballot:
        ballot: Ballot = "neutral"
        for criterion in self.criteria:
            if (comparison := report.comparisons.get(criterion.name)) is None:
                continue
            harm, shortfall, doubt = (
                criterion.harm(comparison),
                criterion.shortfall(comparison),
                self._doubt(comparison),
            )
            if harm == math.inf or harm > self.veto_margin * shortfall + doubt:
                return "veto"
            # A gain needs less proof than a veto, since a liar can claim one anyway.
            if -harm > GAIN_MARGIN * shortfall + comparison.noise:
                ballot = "gain"
        return ballot

    def _doubt(self, comparison: Comparison) -> float:
        """How far noise may take a difference, by Student's t."""
        if comparison.folds < 2:
            return math.inf if comparison.folds else 0
        from scipy.special import stdtrit

        chance = min(MOST_FALSE_ALARMS_OF_A_SITE, FALSE_ALARMS / self.sites)
        return float(stdtrit(comparison.folds - 1, 1 - chance)) * comparison.noise

    def _is_worse_overall(self, criterion: Criterion, reports: Mapping[int, Report]) -> bool:
        """Liars who want the plain model would claim a huge gain, shortfall or noise, so those are clamped."""
        given = (report.comparisons.get(criterion.name) for report in reports.values())
        comparisons = [each for each in given if each is not None and each.plain is not None]
        if len(comparisons) <= self.f + 1:
            return False
        harms = np.sort([criterion.harm(each) for each in comparisons])
        shortfalls = np.sort([criterion.shortfall(each) for each in comparisons])
        noises = np.sort([each.noise for each in comparisons])
        harms = harms.clip(min=harms[self.f])
        shortfalls, noises = (each.clip(max=each[-self.f - 1]) for each in (shortfalls, noises))
        noise = max(_standard_error(harms.tolist()), math.hypot(*noises) / len(noises))
        return bool(harms.mean() > self.veto_margin * shortfalls.mean() + OVERALL_DEVIATIONS * noise)


def is_usable(score: float | None) -> bool:
    return score is not None and abs(score) <= LARGEST_SCORE / 4


def usable(scores: Scores) -> Scores:
    return {name: score for name, score in scores.items() if is_usable(score)}


def clamped_mean(values: Sequence[float], f: int) -> float:
    """The mean, with the f lowest and the f highest moved in to the next, so that f liars change it little."""
    ordered, f = np.sort(values), min(f, (len(values) - 1) // 2)
    return float(ordered.clip(ordered[f], ordered[-f - 1]).mean())


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
