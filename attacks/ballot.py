"""How simulated attackers vote."""

from quorumsgd.attacks.campaign import Campaign
from quorumsgd.compute.ballots import GUARDED, LOSS, PLAIN, Comparison, Report, VoteRules

HUGE = 1e6


def forged_report(campaign: Campaign, rules: VoteRules, report: Report, step: int) -> Report:
    """From the attack's first step on, speak for the model that it wants."""
    honest = report.comparisons.get(LOSS)
    if honest is None or step < campaign.window.start:
        return report
    wants_plain = campaign.attack.wants_plain(is_worse=honest.plain is None or honest.plain > honest.guarded)
    if wants_plain is None:
        return report
    return claim_for(PLAIN if wants_plain else GUARDED, rules).model_copy(update={"scores": report.scores})


def claim_for(model: str, rules: VoteRules) -> Report:
    """Claim an exact and huge difference in each score."""
    claims = {}
    for criterion in rules.criteria:
        bad = HUGE if criterion.lower_is_better else -HUGE
        guarded, plain = (bad, 0) if model == PLAIN else (0, bad)
        claims[criterion.name] = Comparison(guarded=guarded, plain=plain)
    return Report(scores={}, comparisons=claims)
