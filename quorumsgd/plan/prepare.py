"""Everything that can be known before training: each plug-in is found, checked and built here, and nothing starts."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass, replace
from functools import partial

import numpy as np

from quorumsgd.aggregators.chain import Chain
from quorumsgd.compute.optimizer import is_elementwise, resolve_optimizer
from quorumsgd.config.consistency import settle
from quorumsgd.config.load import config_data
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.samples import Data, Indices
from quorumsgd.data.survey.sites import Sites
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import counting_safely
from quorumsgd.link.codecs.base import Codec
from quorumsgd.methods.base import Job, Method, PrivateMethod
from quorumsgd.plan.attacks import (
    ChosenAttack,
    campaigns_of,
    choose_attack,
    choose_attacks,
    resolved_attack,
)
from quorumsgd.plan.auditing import Unrepeatable, check_enough_replies, check_repeatable
from quorumsgd.plan.balancing import check_balancing, with_class_prior
from quorumsgd.plan.callbacks import check_callback
from quorumsgd.plan.chosen_plugin import ChosenPlugin, choose
from quorumsgd.plan.data import DataCache, DealOptions, check_root_size, deal, load_data
from quorumsgd.plan.defence import defence_text, why_not_pooled, with_defence, with_enough_workers
from quorumsgd.plan.hidden_state import check_no_hidden_state
from quorumsgd.plan.loss import build_loss
from quorumsgd.plan.memo import Memo
from quorumsgd.plan.metrics import build_metrics, goal_of, new_meters
from quorumsgd.plan.model import build_learner
from quorumsgd.plan.own_loop import goal_at_sites, keys_of_the_sites, own_loop_job, refuse_own_loop
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.pretrained import check_facts_were_followed, pretrained_facts, with_auxiliary_loss
from quorumsgd.plan.recipe import batch_of, schedule_of, steps_of, with_one_momentum, with_optimizer
from quorumsgd.plan.requirements import (
    Part,
    attack_parts,
    check_combination,
    codec_parts,
    data_parts,
    method_parts,
    optimizer_parts,
    rule_parts,
    setting_parts,
)
from quorumsgd.plan.rules import (
    model_chain,
    model_facts,
    warn_if_no_worker_is_spare,
)
from quorumsgd.plan.sharding import check_shards
from quorumsgd.plan.survey import Conduct, Pending, Survey, as_far_as_here, on_this_host
from quorumsgd.plan.target_scale import with_scaled_targets
from quorumsgd.plan.transport import with_usable_transport
from quorumsgd.plan.voting import (
    check_validation,
    vote_rules,
    why_no_vote,
)
from quorumsgd.record.best import Goal
from quorumsgd.record.migrations import with_defaults_of_its_format
from quorumsgd.registry import CALLBACKS, METRICS, REGISTRY_OF_KEY, Registry
from quorumsgd.transport.tensorpipe.agent import check_torch

log = logging.getLogger("quorumsgd")

_SINGLE_KEYS = [key for key in REGISTRY_OF_KEY if key != "attack"]


@counting_safely()
def prepare(
    given: Config, cache: DataCache | None = None, conduct: Conduct = on_this_host, memo: Memo | None = None
) -> Plan:
    """Check a config. It starts no thread and does not touch CUDA, so that the process can still fork.

    `conduct` holds the survey, if the data is private.
    """
    config = settle(with_defaults_of_its_format(with_usable_transport(given)))
    _check_machine(config)
    planning = partial(_plan, given, config, {} if cache is None else cache, conduct, memo or Memo())
    with _each_message_once():
        try:
            return planning(None)
        except Unrepeatable as error:
            if config.audit != "auto":
                raise
            return planning(f"the server cannot repeat the work: {error.reason}")


@contextmanager
def _each_message_once() -> Iterator[None]:
    said: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _plan(
    given: Config, config: Resolved, cache: DataCache, conduct: Conduct, memo: Memo, obstacle: str | None
) -> Plan:
    """`obstacle` is what an earlier try has found to rule out pooled shards."""
    # Find the plug-ins, and see that they combine.
    attacks = choose_attacks(config)
    chosen = {key: _choose(config, key) for key in _SINGLE_KEYS}
    method, codec = _method(chosen["method"], config.workers), _codec(chosen["compress"])
    merge = model_chain(config)
    undecided = _spelled_out(config, chosen, attacks, merge)
    if method.is_joined:
        undecided = undecided.model_copy(update=keys_of_the_sites(given))
    parts = _parts(undecided, method, codec, attacks)
    obstacle = obstacle or why_not_pooled(undecided, method, parts)
    config, chain = _defended(undecided, method, parts, obstacle)
    _check_optimizer(config)
    for callback in config.callbacks:
        check_callback(callback, config._folders)

    def completed(job: Job, goal: Goal | None, validation: Indices) -> Plan:
        """Let the method and the attacks look at the whole job."""
        _warn_of_sparse_codec(job.config, codec)
        job, settled = _settled(job, method, chosen["method"])
        facts = model_facts(job, settled, validation)
        campaigns = campaigns_of(job, settled, attacks, facts)
        check_shards(job, campaigns)
        job, note_on_prior = with_class_prior(job, settled, campaigns)
        warn_if_no_worker_is_spare(job.config, job.chain, settled)
        defence = defence_text(job.config, job.chain, obstacle, why_no_vote(undecided, settled, parts)) + note_on_prior
        server_attack, rules = chosen["server_attack"], vote_rules(job, goal)
        return Plan(job, merge, settled, campaigns, facts, validation, server_attack, goal, codec, defence, rules)

    def surveyed(sites: Sites) -> Data:
        """First refuse what private data rules out, since the sites may take long to answer."""
        with_data = parts + data_parts(undecided.data.name, is_on_server=False, is_stream=False)
        _defended(undecided, method, with_data, obstacle or why_not_pooled(undecided, method, with_data))
        return conduct(Survey(sites, undecided, method.ranks_per_shard, isinstance(method, PrivateMethod)))

    with torch_threads(1):
        if method.is_joined:
            return completed(own_loop_job(config, chain, chosen["model"], method), goal_at_sites(config), np.arange(0))

        # Load the data, and deal it to the workers.
        facts = pretrained_facts(config, chosen["model"], chosen["data"])
        undecided, config = (with_auxiliary_loss(given, each, facts) for each in (undecided, config))
        loss = build_loss(_choose(config, "loss"))
        asked = config.format, config.workers, config.f, config.servers, config.method.name
        data = load_data(chosen["data"], config.seed, loss.task == "regression", facts, cache, surveyed, asked)
        parts += data_parts(config.data.name, data.train is not None, data.is_stream)
        check_combination(parts + rule_parts(chain, config.votes))
        if undecided.has_default_rule and data.train is None:  # which may rule out the audits, or the vote
            obstacle = obstacle or why_not_pooled(undecided, method, parts)
            config, chain = _defended(undecided, method, parts, obstacle)
        check_validation(config, data, method)
        shards = config.workers // method.ranks_per_shard
        dealing = partial(deal, config.options(DealOptions), data, chosen["split"], shards)
        shares, validation = memo("shares", config, ["optimizer"], dealing)
        check_root_size(chain, data, validation)
        config = config.model_copy(update={"batch": batch_of(given, data)})
        config = config.model_copy(update={"steps": steps_of(config, data, shares, method), "epochs": None})

        # Build the model, and what trains and scores it.
        building = partial(build_learner, config, data, chosen["model"], loss, method)
        learner = memo("model", config, ["optimizer", "split"], building)
        check_facts_were_followed(config, learner.model, data)
        config, learner = with_scaled_targets(given, config, data, learner, loss)
        config, build_optimizer = with_optimizer(config, learner.model)
        optimizer = build_optimizer(learner.model)
        check_combination(parts + optimizer_parts(config.optimizer.name, is_elementwise(optimizer)))
        schedule = schedule_of(config, method.workers_optimize)
        config = with_one_momentum(config, optimizer, schedule)
        metrics = build_metrics(config, data, learner)
        goal = goal_of(config, data, learner, method, metrics)
        job = Job(config, chain, data, shares, learner, build_optimizer, schedule, partial(new_meters, metrics))

        # Let the defences look at the whole job.
        if config.balance_classes:
            check_balancing(config, data, shares, learner)
        if config.audits:
            check_enough_replies(job, method)
            memo("repeatable", config, ["optimizer", "split"], partial(check_repeatable, job))
        if config.audits and given.audit == "auto":
            memo("stateless", config, ["optimizer", "split"], partial(check_no_hidden_state, job))
        return completed(job, goal, validation)


def _defended(config: Resolved, method: Method, parts: list[Part], obstacle: str | None) -> tuple[Resolved, Chain]:
    config, chain = with_defence(config, obstacle, why_no_vote(config, method, parts) is None)
    config_data(config)  # refuses options that config.yaml could not hold
    check_combination(parts + rule_parts(chain, config.votes))
    return with_enough_workers(config, chain, method, obstacle), chain


def check_for_cluster(given: Config) -> Config:
    """Return the resolved config, or the given one if the sites' data is on other hosts."""
    try:
        return prepare(given, conduct=as_far_as_here).config
    except Pending:
        log.info("this host lacks the data of some sites, so the model is checked once they have answered the server.")
        return given


def check_names(config: Config, skip_own: bool = False) -> None:
    """Check the plug-ins' names and options, whatever the data and the number of workers.

    With `skip_own`, leave out those in the user's files, which may be elsewhere.
    """

    def is_checked(*plugins: Plugin) -> bool:
        return not (skip_own and _any_is_own(*plugins))

    for key in _SINGLE_KEYS:
        if is_checked(getattr(config, key)):
            _choose(config, key)
    for place, attack in enumerate(config.attacks):
        if is_checked(attack):
            choose_attack(config, place)
    if is_checked(*config.rule):
        Chain.build(config.rule, config.f, "rule", config._folders)
    if is_checked(config.optimizer):
        _check_optimizer(config)


def check_built_in(config: Config) -> None:
    """Check what needs neither the data nor the user's files."""
    check_names(config, skip_own=True)
    if not _any_is_own(config.method, *config.rule):
        method = _choose(config, "method")()
        refuse_own_loop(config, method)
        obstacle = why_not_pooled(config, method, method_parts(config.method.name, method, config.workers))
        with_enough_workers(*with_defence(config, obstacle, may_vote=False), method, obstacle)


def _any_is_own(*plugins: Plugin) -> bool:
    return any(":" in plugin.name for plugin in plugins)


def _check_machine(config: Config) -> None:
    choose_device(config.device)
    if config.transport == "rpc":
        check_torch()
    for key, package in (("tensorboard", "tensorboard"), ("prometheus", "prometheus_client")):
        if getattr(config, key) and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run: pip install {package}")


def _choose(config: Config, key: str) -> ChosenPlugin:
    return choose(REGISTRY_OF_KEY[key], getattr(config, key), key, config._folders)


def _method(choice: ChosenPlugin, workers: int) -> Method:
    method, name = choice(), choice.entry.name
    if not isinstance(method, Method):
        raise InputError(f"method {name} is not a training method. See `quorumsgd list methods`.")
    size = method.ranks_per_shard
    if workers % size:
        raise Infeasible(
            f"method {name} puts workers in groups of {size}, but workers is {workers}. "
            f"Set workers to a multiple of {size}."
        )
    return method


def _codec(choice: ChosenPlugin) -> Codec | None:
    codec, name = choice(), choice.entry.name
    if codec is None and choice.entry.built_in:
        return None
    if not isinstance(codec, Codec):
        raise InputError(f"compress {name} is not a codec. See `quorumsgd list codecs`.")
    return codec


def _warn_of_sparse_codec(config: Resolved, codec: Codec | None) -> None:
    if codec is None or not codec.is_sparse:
        return
    problem = f"compress {config.compress.name} leaves most of each row many rounds old"
    if config.optimizer.options.get("momentum"):
        log.warning(
            f"{problem}, and with the optimizer's momentum the run may blow up. Use int4, or sgd without momentum."
        )
    elif config.has_stateless_workers and config.worker_momentum:
        log.warning(
            f"{problem}, which costs accuracy where workers keep no momentum, as under the default rule or an audit. "
            "Use sign or int4, or name a rule."
        )


def _spelled_out(
    config: Resolved, chosen: Mapping[str, ChosenPlugin], attacks: Sequence[ChosenAttack], merge: Chain
) -> Resolved:
    """Return the config with each plug-in under its full name, and with all of its options."""

    def located(registry: Registry, key: str, plugin: Plugin) -> Plugin:
        return plugin if plugin.is_named("accuracy") else choose(registry, plugin, key, config._folders).plugin

    plugins = {
        **{key: choice.plugin for key, choice in chosen.items()},
        "attack": resolved_attack(config, attacks),
        "model_rule": merge.plugins,
        "metrics": tuple(located(METRICS, "metrics", plugin) for plugin in config.metrics),
        "callbacks": tuple(located(CALLBACKS, "callbacks", plugin) for plugin in config.callbacks),
    }
    return config.model_copy(update=plugins)


def _parts(config: Config, method: Method, codec: Codec | None, attacks: Sequence[ChosenAttack]) -> list[Part]:
    parts = setting_parts(config)
    parts += method_parts(config.method.name, method, config.workers)
    parts += codec_parts(config.compress.name, codec)
    for each in attacks:
        parts += attack_parts(each.plugin.name, each.attack)
    return parts


def _check_optimizer(config: Config) -> None:
    """What `auto` stands for is known only once the model is built."""
    if not config.optimizer.is_named("auto"):
        resolve_optimizer(config.optimizer, config._folders)


def _settled(job: Job, method: Method, choice: ChosenPlugin) -> tuple[Job, Method]:
    """Have the method decide its `auto` options, and note them in the config."""
    settled = method.settle(job)
    if settled is method or not is_dataclass(settled):
        return job, settled
    decided = replace(choice, arguments=asdict(settled)).plugin
    return replace(job, config=job.config.model_copy(update={"method": decided})), settled
