"""What `rule: auto` and `audit: auto` stand for in a job.

Where any process can compute any shard's task, the workers pool their shards and the server takes the plain mean,
which it verifies if f is above 0. Elsewhere it trains the plain mean beside the rule `guarded`, and the sites vote.
"""

import logging
from collections.abc import Sequence

from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.consistency import check_honest_majority
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.config.values import Audit
from quorumsgd.methods.base import Job, Method, PrivateMethod
from quorumsgd.plan.requirements import Part, why_unrepeatable
from quorumsgd.plan.round_f import AnyConfig, with_round_f
from quorumsgd.plan.rules import check_enough_workers, worker_chain

log = logging.getLogger("quorumsgd")


def why_not_pooled(config: Config, method: Method, parts: Sequence[Part]) -> str | None:
    """Return what keeps these parts of a job from the pooled mean, as a clause."""
    if not config.has_default_rule:
        return "the config names it"
    if config.audit is None:
        return "audit is false"
    if isinstance(method, PrivateMethod):
        return f"method {config.method.name} keeps each worker's data private"
    return why_unrepeatable(parts)


def with_defence(config: AnyConfig, obstacle: str | None, may_vote: bool) -> tuple[AnyConfig, Chain]:
    """Return the config with its rule and audit decided. Its rule stays `auto` for pooled shards, and for a vote."""
    if obstacle is None:
        audit = Audit.model_validate({}) if config.f and config.audit == "auto" else config.audit
        config = config.model_copy(update={"audit": audit})
        return config, Chain.build(config.rule, 0)
    is_guarded = config.has_default_rule and config.f > 0
    chain = Chain.build([Plugin("guarded")], config.f) if is_guarded else worker_chain(config)
    rule = config.rule if is_guarded and may_vote else chain.plugins
    return config.model_copy(update={"rule": rule, "audit": config.audits}), chain


def with_enough_workers(config: AnyConfig, chain: Chain, method: Method, obstacle: str | None) -> AnyConfig:
    """A rule needs an honest majority, and some number of updates. The pooled mean needs one sound worker."""
    if obstacle is None:
        if config.round_f is not None:
            log.warning("round_f changes nothing, since every drawn update is verified. Remove it, or name a rule.")
        return config.model_copy(update={"round_f": None})
    check_honest_majority(config, f" Rule {chain.name} runs, since {obstacle}.")
    config = with_round_f(config, chain, method)
    check_enough_workers(config, chain, method)
    return config


def differences_are_suspect(job: Job) -> bool:
    """An honest worker's updates may keep differing from the others', unless the server has dealt the data evenly."""
    config = job.config
    is_dealt_evenly = job.data.train is not None and config.split.is_named("iid")
    stands_for_private_data = job.chain.name == "guarded"
    is_verified = config.pools_shards and config.audits is not None
    return is_dealt_evenly and not stands_for_private_data and not is_verified


def defence_name(config: Config, chain: Chain) -> str:
    """Return the summary's `defence`."""
    if config.pools_shards:
        return "verified" if config.audits else "none"
    if config.votes:
        return "voted"
    return "none" if chain.rule.is_plain_mean and not config.f and not config.audits else "rule"


def defence_text(config: Config, chain: Chain, obstacle: str | None, why_no_vote: str | None) -> str:
    """Say which defence runs, and why."""
    name = defence_name(config, chain)
    if name == "none":
        return "no defence, since f is 0"
    if name == "verified":
        text = "the verified mean, since the server can repeat the workers' work"
        return text if config.servers == 1 else f"{text} (several servers ban liars, but undo no steps)"
    if name == "voted":
        return (
            f"the sites vote between a plain and a guarded model, since {obstacle}. "
            "That is up to twice the work, which naming a rule avoids"
        )
    text = f"rule {chain.name}{' with audits' if config.audits else ''}, since {obstacle}"
    return f"{text}. There is no vote, since {why_no_vote}" if why_no_vote else text
