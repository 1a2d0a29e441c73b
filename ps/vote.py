"""The choice between the plain and the guarded model, and the end of a plain model that has clearly lost."""

import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from quorumsgd.compute.ballots import GUARDED, LOSS, PLAIN, Outcome, Report, VoteRules
from quorumsgd.compute.learner import Learner
from quorumsgd.ps.events import EventLog
from quorumsgd.ps.plain_model import PlainModel

log = logging.getLogger("quorumsgd")

CLEARLY_WORSE = 0.5  # as a share of the guarded model's loss
EVALUATIONS_TO_RECOVER, SHARE_TO_RECOVER = 2, 0.05  # the share is of the run's steps
MOST_NAMED = 8


@dataclass
class _Standing:
    """Where the vote stands. It goes into a checkpoint as it is."""

    chosen: str = GUARDED
    vetoed_by: list[int] = field(default_factory=list)
    gained_by: list[int] = field(default_factory=list)
    reason: str = "the sites have not voted yet"
    lowest_plain_loss: float | None = None  # of the median site
    hopeful_at: int = 0  # the last step at which the plain model was gaining ground, or not far behind
    evaluations_since: int = 0


@dataclass
class Vote:
    rules: VoteRules
    plain: PlainModel
    events: EventLog
    steps: int
    quorum: int
    _standing: _Standing = field(default_factory=_Standing)

    @property
    def chosen(self) -> str:
        return GUARDED if self.has_ended else self._standing.chosen

    @property
    def has_ended(self) -> bool:
        return self.plain.ending is not None

    def rival(self) -> dict[str, Learner]:
        return {PLAIN: self.plain.learner}

    def count(self, step: int, fresh: Mapping[int, Report], latest: Mapping[int, Report]) -> None:
        """A site that is away keeps the ballot that it last gave."""
        if self.has_ended:
            return
        standing, outcome = self._standing, self.rules.count(latest)
        before = standing.chosen, standing.vetoed_by
        standing.vetoed_by, standing.gained_by = outcome.ranks_with("veto"), outcome.ranks_with("gain")
        standing.chosen, standing.reason = outcome.chosen, _reason(outcome, self.rules.f)
        voters = sum(bool(report.comparisons) for report in fresh.values())
        if voters < min(self.quorum, 2 * self.rules.f + 1):  # the honest must be a majority
            standing.chosen, standing.reason = GUARDED, f"only {voters} sites have voted"
        if before != (standing.chosen, standing.vetoed_by):
            self.events.record(step, None, "voted", f"the {standing.chosen} model leads, since {standing.reason}")
        if self._has_clearly_lost(step, fresh):
            self.plain.end(step, "most sites find it far worse than the guarded one, and it has stopped improving")

    def counts(self) -> dict[str, float]:
        standing = self._standing
        return {} if self.has_ended else {"vetoes": len(standing.vetoed_by), "gains": len(standing.gained_by)}

    def facts(self) -> dict[str, Any]:
        standing, ending = self._standing, self.plain.ending
        reason = standing.reason if ending is None else f"the plain one ended at step {ending.step}: {ending.reason}"
        return {
            "chosen": self.chosen,
            "chosen_since": reason,
            "vetoed_by": standing.vetoed_by,
            "gained_by": [] if ending else standing.gained_by,
            "plain_ended_at": ending and ending.step,
        }

    def facts_of(self, rank: int, report: Report) -> dict[str, Any]:
        both = {"guarded_scores": report.scores.get(GUARDED), "plain_scores": report.scores.get(PLAIN)}
        return both | {"ballot": self.rules.ballot_of(report) if report.comparisons else None}

    def export(self) -> dict[str, Any]:
        return {"vote": asdict(self._standing) | {"chosen": self.chosen}} | self.plain.export()

    def load(self, state: Mapping[str, Any]) -> None:
        self._standing = _Standing(**state.get("vote", {}))
        self.plain.load(state)

    def _has_clearly_lost(self, step: int, reports: Mapping[int, Report]) -> bool:
        """One that is behind may only be slower, since it has more to learn. So it must also have stopped improving."""
        losses = [report.comparisons[LOSS] for report in reports.values() if LOSS in report.comparisons]
        if len(losses) <= 2 * self.rules.f:
            return False
        standing, criterion = self._standing, self.rules.criteria[0]
        far_behind = sum(criterion.harm(each) > CLEARLY_WORSE * criterion.shortfall(each) for each in losses)
        loss = statistics.median_low(math.inf if each.plain is None else each.plain for each in losses)
        is_lowest = loss < (math.inf if standing.lowest_plain_loss is None else standing.lowest_plain_loss)
        if is_lowest:
            standing.lowest_plain_loss = loss
        if is_lowest or 2 * far_behind <= len(losses):
            standing.hopeful_at, standing.evaluations_since = step, 0
            return False
        standing.evaluations_since += 1
        has_had_time = step - standing.hopeful_at >= SHARE_TO_RECOVER * self.steps
        return has_had_time and standing.evaluations_since >= EVALUATIONS_TO_RECOVER


def _reason(outcome: Outcome, f: int) -> str:
    vetoes, gains = outcome.ranks_with("veto"), outcome.ranks_with("gain")
    if outcome.is_vetoed:
        who = _sites_do(vetoes, "find") if vetoes else "the sites together find"
        return f"{who} the plain one clearly worse" + (f", though {_sites_do(gains, 'gain')} from it" if gains else "")
    if not gains:
        return "no site gains from the plain one"
    caution = " (what so few sites know could be a backdoor)" if len(gains) <= f else ""
    return f"{_sites_do(gains, 'gain')} from it and no site finds it clearly worse{caution}"


def _sites_do(ranks: list[int], verb: str) -> str:
    if len(ranks) == 1:
        return f"site {ranks[0]} {verb}s"
    return f"{len(ranks)} sites {verb}" if len(ranks) > MOST_NAMED else f"sites {', '.join(map(str, ranks))} {verb}"
