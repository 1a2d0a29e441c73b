"""What to leave out of the summaries if the job cannot be planned with all that they claim."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import chain, combinations, islice

from quorumsgd.data.cells import folded
from quorumsgd.data.survey.sites import Summaries
from quorumsgd.data.survey.summary import Spread, Summary

MOST_TRIES = 16


def without_doubtful_claims(summaries: Summaries, f: int) -> Iterator[tuple[tuple[int, ...], Summaries]]:
    """Yield up to f sites, and the summaries without what those claim and no surely honest site confirms."""
    claims = {rank: _claims(summary) for rank, summary in summaries.items()}
    confirmed = {claim for claim, count in Counter(chain.from_iterable(claims.values())).items() if count > f}
    doubts = {rank: len(own - confirmed) for rank, own in claims.items()}
    doubted = sorted(filter(doubts.get, doubts), key=lambda rank: -doubts[rank])
    choices = (combinations(doubted, count) for count in range(1, min(f, len(doubted)) + 1))
    for ranks in islice(chain.from_iterable(choices), MOST_TRIES):
        yield ranks, {**summaries, **{rank: _only(summaries[rank], confirmed) for rank in ranks}}


def _claims(summary: Summary) -> set[Hashable]:
    claims: set[Hashable] = {("class", name) for name, _ in summary.labels or ()}
    claims.add(("shape", *summary.shape))
    for name, column in summary.columns.items():
        if isinstance(column, Spread):
            claims.add(("numbers", folded(name)))
        elif column:
            claims |= {("category", folded(name), category) for category in column}
    return claims


def _only(summary: Summary, confirmed: set[Hashable]) -> Summary:
    columns = dict(summary.columns)
    for name, column in summary.columns.items():
        if isinstance(column, list):
            columns[name] = [category for category in column if ("category", folded(name), category) in confirmed]
        elif ("numbers", folded(name)) not in confirmed:
            columns[name] = None
    labels = summary.labels and [claim for claim in summary.labels if ("class", claim[0]) in confirmed]
    shape = summary.shape if ("shape", *summary.shape) in confirmed else []
    return summary.model_copy(update={"labels": labels, "columns": columns, "shape": shape})
