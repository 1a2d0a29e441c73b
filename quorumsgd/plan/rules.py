"""Builds the rules for the workers' rows and for the servers' models, and checks that there are enough of each."""

import logging

from quorumsgd.aggregators.chain import Chain
from quorumsgd.compute.model_facts import ModelFacts, embeddings_of, layers_of
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.samples import Indices, unaugmented
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.chosen_plugin import warn_if_state_has_a_default
from quorumsgd.traits import Trait

log = logging.getLogger("quorumsgd")


def worker_chain(config: Config) -> Chain:
    chain = Chain.build(config.rule, config.f, "rule", config._folders)
    for stage in chain.own_stages:
        warn_if_state_has_a_default("rule", stage.entry, stage.arguments)
    return chain


def check_enough_workers(config: Config, chain: Chain, method: Method) -> None:
    workers, f = config.workers, config.rule_f
    least = chain.min_rows(f)
    if workers < least:
        raise Infeasible(
            f"rule {chain.name} with f={f} needs at least {least} workers{chain.bound_note()}, "
            f"but workers is {workers}.\nSet workers to {least} or more{chain.smaller_f(workers, f)}."
        )
    rows = method.rows_per_round(workers)
    least = max(least, 2 * f + 1)
    if rows < least:
        cause = f"method {config.method.name} gives the rule the rows of {rows} workers"
        if not method.draws_workers(workers):
            cause += ", and all attackers may be among them"
        elif config.round_f is None:  # no f was low enough
            f, least = 0, chain.min_rows(0)
        key = "f" if config.round_f is None else "round_f"
        other_fix = f", or lower {key}" if f else ""
        raise Infeasible(
            f"{cause}. Rule {chain.name} with {key}={f} needs {least}.\n"
            f"Raise workers or the method's share of them{other_fix}."
        )
    try:
        chain.check(rows, f)
    except InputError as error:
        raise Infeasible(str(error)) from None


def warn_if_no_worker_is_spare(config: Resolved, chain: Chain, method: Method) -> None:
    f, rows = config.rule_f, method.rows_per_round(config.workers)
    if config.pools_shards or config.quorum == config.workers or chain.accepts(rows - 1, f):
        return
    needs = f"rule {chain.name} with f={f} needs all of its {rows} updates"
    if config.min_f < f:
        log.warning(f"{needs}, so one absent worker lowers f. Add workers, or set min_f to {f} to wait for it instead.")
    elif not method.draws_workers(config.workers):  # or else another stands in
        log.warning(f"{needs}, so the run waits for any worker that is absent. Add workers to go on without it.")


def model_facts(job: Job, method: Method, validation: Indices) -> ModelFacts | None:
    """Return what plug-ins may know of the model, and check that it has all that the rule needs."""
    config, chain, train = job.config, job.chain, job.data.train
    if not method.traits.offers(Trait.WHOLE_MODEL):
        return None
    if "loss_after" in chain.needs and not len(validation):
        raise InputError(
            f"rule {chain.name} needs loss_after, a loss on samples that no worker gets. Set validation, say to 0.1."
        )
    samples, batch = None if train is None else unaugmented(train), config.eval_batch or config.batch
    shapes, embeddings = layers_of(job.initial), embeddings_of(job.initial)
    return ModelFacts(shapes, method.step_size(job), samples, validation, batch, config.seed, embeddings)


def model_chain(config: Config) -> Chain:
    chain = Chain.build(config.model_rule, config.f_servers, "model_rule", config._folders)
    if chain.root_size or chain.keeps_state or chain.needs:
        raise InputError(
            f"model_rule {chain.name} needs state, trusted data or the model's layout, and a merge has none. "
            "Use median."
        )
    copies, least = config.copies_needed, chain.min_rows(config.f_servers)
    if config.servers > 1:
        if copies < least:
            raise InputError(
                f"model_rule {chain.name} with f_servers={config.f_servers} needs {least} copies, and a merge may have "
                f"only {copies}.\nSet servers to {least + config.f_servers} or more, or model_rule to median."
            )
        chain.check(copies, config.f_servers)
    return chain
