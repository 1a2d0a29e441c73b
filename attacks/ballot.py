"""How simulated attackers vote."""

from quorumsgd.attacks.campaign import Campaign
from quorumsgd.compute.ballots import LOSS, Comparison, Report, VoteRules

HUGE = 1e6


def forged_report(campaign: Campaign, rules: VoteRules, report: Report, step: int) -> Report:
    """From the attack's first step on, claim an exact and huge difference in favour of the model that it wants."""
    honest = report.comparisons.get(LOSS)
    if honest is None or step < campaign.window.start:
        return report
    wants_plain = campaign.attack.wants_plain(is_worse=honest.plain is None or honest.plain > honest.guarded)
    if wants_plain is None:
        return report
    claims = {}
    for criterion in rules.criteria:
        good, bad = (0, HUGE) if criterion.lower_is_better else (0, -HUGE)
        claims[criterion.name] = (
            Comparison(guarded=bad, plain=good) if wants_plain else Comparison(guarded=good, plain=bad)
        )
    return report.model_copy(update={"comparisons": claims})
