"""A table's columns as the sites agree on them: which there are, their categories, their scaling and their gaps."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quorumsgd.data.cells import folded
from quorumsgd.data.survey.agreement import Disagreement
from quorumsgd.data.survey.claims import all_names, capped, common_claim, pooled_median, pooled_scale
from quorumsgd.data.survey.sites import Summaries, sizes_of, workers_named
from quorumsgd.data.survey.summary import Name, Spread
from quorumsgd.data.table_values import Missing
from quorumsgd.errors import shown

log = logging.getLogger("quorumsgd")

Claims = Mapping[int, Spread | list[Name] | None]  # on one column, by rank
MOST_NAMED = 5  # columns in one warning


class Input(NamedTuple):
    fill: float = 0.0
    mean: float = 0.0
    std: float = 1.0
    far: tuple[int, ...] = ()  # the ranks that have no part in the mean and the deviation


def column_notes(summaries: Summaries, f: int, missing: Missing, standardise: bool) -> dict[str, Any]:
    features, sizes = _features(summaries, f), sizes_of(summaries)
    inputs, categories, far = list[Input](), dict[str, list[Name]](), dict[int, list[str]]()
    for name, claims in features.items():
        if _is_categorical(name, claims, f):
            categories[name] = _categories(claims, f)
            inputs += [Input()] * len(categories[name])
            continue
        numeric = _numeric(claims, sizes, f, missing)
        inputs.append(numeric if standardise else Input(numeric.fill))
        for rank in inputs[-1].far:
            far.setdefault(rank, []).append(name)
    for rank, names in far.items():
        log.warning(
            f"the values of worker {rank} in {_listed(names)} lie far from the other sites'. "
            "The others set the scaling there, and far values are compressed. Check the units."
        )
    notes: dict[str, Any] = {"features": list(features)}
    if missing in ("mean", "median"):
        notes["fill"] = [each.fill for each in inputs]
    notes |= {"mean": [each.mean for each in inputs], "std": [each.std for each in inputs]}
    optional = {"categories": categories, "squashed": [place for place, each in enumerate(inputs) if each.far]}
    return notes | {key: value for key, value in optional.items() if value}


def _features(summaries: Summaries, f: int) -> dict[str, Claims]:
    """Keep the columns that all but f sites have, in the order and the spelling of the commonest header."""
    by_column: dict[str, dict[int, Any]] = {}
    for rank, summary in summaries.items():
        for name, claim in summary.columns.items():
            by_column.setdefault(folded(name), {})[rank] = claim
    headings: dict[str, str] = {}
    for header, _ in Counter(tuple(summary.columns) for summary in summaries.values()).most_common():
        for name in header:
            headings.setdefault(folded(name), name)
    features, left_out = dict[str, Claims](), list[str]()
    for key, name in headings.items():
        holders = by_column[key].keys()
        if len(holders) <= f:
            left_out.append(name)
        elif len(summaries) - len(holders) <= f:
            features[name] = by_column[key]
        else:
            raise Disagreement(
                f"data: the table of {workers_named(summaries.keys() - holders)} lacks the column {shown(name)}, which "
                f"that of {workers_named(holders)} has.\nGive all sites the same columns, or add it to data.ignore."
            )
    if not features:
        raise Disagreement("data: the sites' tables have no column in common. Give all sites the same header.")
    if left_out:
        log.warning(f"the model does not get {_listed(left_out)}, which too few sites have. See to the headers.")
    return features


def _is_categorical(name: str, claims: Claims, f: int) -> bool:
    kinds = {rank: "words" if isinstance(claim, list) else "numbers" for rank, claim in claims.items() if claim}

    def conflict(one: int, other: int) -> str:
        return (
            f"the column {shown(name)} has {kinds[one]} at worker {one}, but {kinds[other]} at worker {other}. "
            "Mend it, or add it to data.categorical."
        )

    if not kinds:  # it is empty everywhere
        return sum(isinstance(claim, list) for claim in claims.values()) > f
    return common_claim(kinds, f, conflict) == "words"


def _categories(claims: Claims, f: int) -> list[Name]:
    lists = [claim for claim in claims.values() if isinstance(claim, list) and claim]
    names = all_names(lists, f)
    return sorted(
        {name if isinstance(name, str) else float(name) for name in names}, key=lambda name: (str(name), repr(name))
    )


def _numeric(claims: Claims, sizes: Mapping[int, int], f: int, missing: Missing) -> Input:
    spreads = {rank: claim for rank, claim in claims.items() if isinstance(claim, Spread)}
    scale = pooled_scale(spreads, sizes, f)
    if missing not in ("mean", "median"):
        return Input(0.0, scale.mean, scale.std or 1.0, tuple(scale.far))
    fill = pooled_median(spreads, sizes, f, scale) if missing == "median" else scale.mean
    shares = {rank: claim.known if claim else 0 for rank, claim in claims.items() if not isinstance(claim, list)}
    known = float(np.average(list(shares.values()), weights=capped([sizes[rank] for rank in shares], f)))
    # The scaling is that of the column with its gaps filled.
    mean = scale.mean + (1 - known) * (fill - scale.mean)
    std = math.sqrt(known * scale.std**2 + known * (1 - known) * (fill - scale.mean) ** 2)
    return Input(fill, mean, std or 1.0, tuple(scale.far))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return f"the column{'s' * (len(names) > 1)} {', '.join(map(shown, names[:MOST_NAMED]))}{more}"
