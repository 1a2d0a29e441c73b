from dataclasses import replace

import numpy as np

from quorumsgd.aggregators.arc import arc_factors
from quorumsgd.aggregators.base import Aggregate, Context, Rule, mean_of
from quorumsgd.aggregators.caf import filtered
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.reputation_history import History
from quorumsgd.aggregators.reputation_hull import blame_group_off_hull
from quorumsgd.aggregators.rows import Rows
from quorumsgd.registry import RULES

# The constants here and in the two reputation_* files were chosen on a validation split.
FAINTEST_AGREEMENT = 0.05  # a smaller typical cosine is noise
LONGEST = 3.0  # times the clipping radius, beyond which a row's length costs credit
LEAST_EARNED = 1e-6  # so that the credit never sums to zero
LEAST_GROUP_CREDIT = 0.25  # with less, honest workers that hold a rare class would stay outcasts for good
FILTERED_SHARE = 0.3  # of the weights, once there is a history; more would cost accuracy when nobody attacks


@RULES.register("reputation")
class Reputation(Rule):
    """Clips the updates as `arc` does, and weights each by the credit that its worker's recent updates have earned.

    Honest updates change from step to step partly together, because the model moves, and partly on their own, because
    each worker's batch changes. A worker loses credit if its changes run against those of most others, if they echo
    another worker's, or if its update is far too long. A group of f workers loses credit while its updates lie away
    from the affine hull of the other updates, since non-IID data mostly spreads updates within that hull.

    A fraction of the weights also passes through the filter of `caf`. That fraction is 1 at first, and 0.3 after 20
    steps. So on the first step, and in `quorumsgd.aggregate`, the rule equals `arc+caf`. With f = 0 the result is the
    mean.

    The rule has no proof of robustness. Its result is never longer than the longest honest update, but an attacker that
    knows these tests can pass them. The attack `pair` does so, as [the results](results.md#named-rules) show.

    Cost: that of `arc+caf`, and 2,048 columns of state for each worker.
    Source: this project.
    """

    keeps_state = True
    follows_workers = True

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        if f == 0:
            return replace(mean_of(rows, np.arange(len(rows))), state=context.state)
        assert context.ranks is not None
        clipping = arc_factors(rows.norms(), f)
        distances = rows.mixed(np.diag(clipping)).distances()

        history = History(context.state, context.ranks)
        history.note_changes(rows)
        credit = _own_credit(history.cosines(), clipping, history.experience())

        history.note_blame(blame_group_off_hull(distances, credit, f))
        credit = credit - _cut_for_blame(credit, history.blame(), f)

        weights = _partly_filtered(distances, credit, f, history.experience()) * clipping
        return Aggregate(rows.weighted_sum(weights), weights, state=history.as_state())


def _own_credit(cosines: Floats, clipping: Floats, experience: float) -> Floats:
    """Return what each worker keeps of a credit of 1. The tests count as far as there is experience to go by."""
    agreement = np.median(cosines, axis=1)
    typical = float(np.median(agreement))
    earned = _credit_for_agreement(agreement, typical) / _penalty_for_echoes(cosines, typical)
    earned *= _credit_for_length(clipping)
    lost = 1 - np.maximum(earned, LEAST_EARNED)
    return np.asarray(1 - experience * lost)


def _credit_for_agreement(agreement: Floats, typical: float) -> Floats:
    """Give full credit down to a quarter of the typical agreement, and none from half a typical one below that."""
    enough = min(typical, typical / 4)  # the first, if it is negative
    unit = max(abs(typical), FAINTEST_AGREEMENT)
    shortfall = (enough - agreement) / unit
    return np.clip(1 - 2 * shortfall, 0, 1)


def _penalty_for_echoes(cosines: Floats, typical: float) -> Floats:
    """Return the cube of the number of workers that change as each one does, itself included."""
    room = max(1 - typical, 1e-3)
    likeness = (2 * cosines - 1 - typical) / room  # 0 halfway from the typical cosine to 1, and 1 at 1
    echoes = np.clip(likeness, 0, 1) ** 2
    voices = np.maximum(1, echoes.sum(axis=1))
    return np.asarray(voices**3)


def _credit_for_length(clipping: Floats) -> Floats:
    """Give full credit up to LONGEST clipping radii. Beyond, it falls with the square of the length."""
    return np.minimum(1, LONGEST * clipping) ** 2


def _cut_for_blame(credit: Floats, blame: Floats, f: int) -> Floats:
    """Return the credit that blame above 1 costs. Once f workers' worth is gone, the rest are honest and keep it."""
    kept_share = np.maximum(blame, 1) ** -3.0
    kept_share = np.maximum(kept_share, LEAST_GROUP_CREDIT)
    cut = credit * (1 - kept_share)
    already_lost = len(credit) - credit.sum()
    allowed = max(0.0, f - already_lost)
    if cut.sum() <= allowed:
        return cut
    return np.asarray(cut * allowed / cut.sum())


def _partly_filtered(distances: Floats, credit: Floats, f: int, experience: float) -> Floats:
    """Turn credit into weights that sum to 1: part of them through `caf`, and with experience the rest directly."""
    direct_share = experience * (1 - FILTERED_SHARE)
    direct = direct_share * credit / credit.sum()
    through_caf = (1 - direct_share) * filtered(distances, credit, len(credit) - 2 * f)
    return np.asarray(through_caf + direct)
