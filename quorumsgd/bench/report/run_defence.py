"""The part of a run's page about its defence: audits, bans and steps made again, or the vote and the sites' scores."""

from collections import Counter
from collections.abc import Sequence

from quorumsgd.bench.record import VERIFIED, VOTED
from quorumsgd.bench.report.page import Part
from quorumsgd.bench.report.run_state import GOING_BACK, Record, RunState
from quorumsgd.bench.report.table import Entry, Number, Table
from quorumsgd.record.sites import choice_text, site_text

MOST_SITE_SCORES = 8
CAUSES = {"undone": "a ban", "shard_lost": "a lost shard"}


def defence_parts(state: RunState) -> list[Part]:
    return [*_audits(state), *_steps_made_again(state), *_vote(state), *_site_scores(state)]


def _audits(state: RunState) -> list[Part]:
    if not state.has_audits and not state.bans:
        return []
    audits = state.summary.get("audits")
    sentences = ["In an audit the server repeats a worker's task, and bans the worker if the results differ."]
    if audits is not None:
        sentences.append(f"The server made {audits:,} audit{'s' * (audits != 1)}.")
    elif not state.summary:
        sentences.append("The audits are counted when the run ends.")
    if not state.bans:
        return [Part("bans", "Audits and bans", " ".join([*sentences, "No worker has been banned."]))]
    ranks, reasons = sorted(state.bans), {event["worker"]: event["detail"] for event in state.events_of("banned")}
    columns: dict[str, Sequence[Entry]] = {"worker": ranks}
    if state.attackers:
        columns["role"] = list(map(state.role, ranks))
    columns["banned at step"] = [state.bans[rank].step for rank in ranks]
    columns["why"] = [reasons.get(rank, "") for rank in ranks]
    return [Part("bans", "Audits and bans", " ".join(sentences), Table.of_columns(columns))]


def _steps_made_again(state: RunState) -> list[Part]:
    rows = [[event["step"], CAUSES[event["kind"]], event["detail"]] for event in state.events_of(*GOING_BACK)]
    if not rows:
        is_settled = state.defence == VERIFIED and state.undoing_after is None
        return [Part("undone", "Undone steps", "No step has been undone.")] * is_settled
    count = state.summary.get("undone_steps")
    sentences = [f"Bans undid {count:,} step{'s' * (count > 1)} in all."] if count else []
    if state.events_of("shard_lost"):
        sentences.append("After a shard is lost, the run goes back to its last checkpoint.")
    return [Part("undone", "Undone steps", " ".join(sentences), Table(["at step", "cause", "what happened"], rows))]


def _vote(state: RunState) -> list[Part]:
    if state.defence != VOTED:
        return []
    standing = choice_text(state.sites) or "the sites have not voted yet"
    caption = f"{'In the end' if state.summary else 'So far'} {standing}."
    rows = [[event["step"], event["detail"]] for event in state.events_of("voted")]
    return [Part("vote", "The vote", caption, Table(["step", "what changed"], rows) if rows else None)]


def _site_scores(state: RunState) -> list[Part]:
    """Under a vote it has the scores of both models, for as long as both train."""
    sites, has_vote = state.sites.get("sites", []), "chosen" in state.sites
    models = {"guarded_scores": "guarded: ", "plain_scores": "plain: "} if has_vote else {"scores": ""}
    reported = Counter(name for site in sites for name in site["scores"] or ())
    scores: dict[str, Sequence[Entry]] = {}
    for name, _ in reported.most_common(MOST_SITE_SCORES):
        for model, prefix in models.items():
            if any(site.get(model) for site in sites):
                heading = prefix + name + ", %" * name.endswith("accuracy")
                scores[heading] = [_site_score(site.get(model) or {}, name) for site in sites]
    if not scores:
        return []
    ranks = range(len(sites))
    columns: dict[str, Sequence[Entry]] = {"site": ranks}
    if state.attackers:
        columns["role"] = list(map(state.role, ranks))
    columns["step"] = [site.get("scored_at") for site in sites]
    ballots = [site_text({"ballot": site.get("ballot")}) or site.get("ballot") or "" for site in sites]
    pairs = [*columns.items(), *scores.items(), *[("ballot", ballots)] * any(ballots)]  # a site may name a score "site"
    table = Table([heading for heading, _ in pairs], list(zip(*(entries for _, entries in pairs), strict=True)))
    caption = "Each site reports these for its own held-out data, and nobody can check them."
    return [Part("sites", "Each site's scores", caption, table)]


def _site_score(scores: Record, name: str) -> Number:
    value = scores.get(name)
    if value is not None and name.endswith("accuracy"):
        return Number(100 * value)
    return Number(value, digits="#.4g" if value is not None and abs(value) < 1000 else ".4g")
