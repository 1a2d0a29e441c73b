"""Everything that can be known before training: each plug-in is found, checked and built here, and nothing starts."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.compute.optimizer import resolve_optimizer
from quorumsgd.config.consistency import settle
from quorumsgd.config.load import config_data
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.data.samples import Data, Indices, ServersTest
from quorumsgd.data.shard import Shard
from quorumsgd.data.stream import Stream, StreamShard
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.hardware.devices import choose_device, torch_threads
from quorumsgd.hardware.gpus import counting_safely
from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.plain import PlainLink
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.attacks import campaigns_of, check_labels_are_used, choose_attack, choose_attacks, resolved_attack
from quorumsgd.plan.auditing import check_auditable, check_repeatable
from quorumsgd.plan.balancing import balanced, check_balancing
from quorumsgd.plan.callbacks import check_callback
from quorumsgd.plan.chosen_plugin import ChosenPlugin, choose
from quorumsgd.plan.data import DataCache, check_root_size, deal, load_data
from quorumsgd.plan.loss import build_loss
from quorumsgd.plan.memo import Memo
from quorumsgd.plan.metrics import build_metrics, goal_of, new_meters
from quorumsgd.plan.model import build_learner
from quorumsgd.plan.recipe import batch_of, schedule_of, steps_of, with_one_momentum, with_optimizer
from quorumsgd.plan.round_f import with_round_f
from quorumsgd.plan.rules import model_chain, model_facts, warn_if_no_worker_is_spare, worker_chain
from quorumsgd.plan.target_scale import with_scaled_targets
from quorumsgd.plan.transport import with_usable_transport
from quorumsgd.record.best import Goal
from quorumsgd.record.migrations import with_defaults_of_its_format
from quorumsgd.registry import CALLBACKS, METRICS, REGISTRY_OF_KEY, Registry
from quorumsgd.task import Spec
from quorumsgd.transport.tensorpipe.agent import check_torch

log = logging.getLogger("quorumsgd")

_SINGLE_KEYS = [key for key in REGISTRY_OF_KEY if key != "attack"]


@dataclass(frozen=True)
class Plan:
    job: Job
    model_chain: Chain
    method: Method
    campaigns: Campaigns
    model_facts: ModelFacts | None
    validation: Indices  # the training samples that no worker gets
    server_attack: Callable[..., Tensor]
    goal: Goal | None
    codec: Codec | None
    own_data: Mapping[str, str] = field(default_factory=dict)  # fingerprints of the private data on this host

    @property
    def config(self) -> Resolved:
        return self.job.config

    @property
    def chain(self) -> Chain:
        return self.job.chain

    @property
    def data(self) -> Data:
        return self.job.data

    @property
    def has_free_sites(self) -> bool:
        """Whether a worker's replies mean the same with any batch, and any number of other workers."""
        return self.data.train is None and not self.data.is_stream and not self.method.fixes_sites

    @property
    def learner(self) -> Learner:
        return self.job.initial

    @cached_property
    def spec(self) -> Spec:
        return Spec(self.config.workers, self.config.seed, self.method.forms(self.job), self.learner.dtype)

    @cached_property
    def plain_link(self) -> PlainLink:
        return PlainLink(self.spec, torch.bfloat16 if self.config.wire == "bfloat16" else self.spec.dtype)

    def shard(self, rank: int) -> Shard:
        number, private = rank // self.method.ranks_per_shard, self.data.private
        samples = self.data.train if private is None else private(number)
        if not samples:
            raise InputError(f"data {self.config.data.name} has no training samples for worker {rank}. Give it some.")
        indices = self.job.shares[number] if private is None else np.arange(len(samples))
        config, kind = self.config, StreamShard if isinstance(samples, Stream) else Shard
        shard = kind(samples, indices, config.batch, config.seed, number)
        if isinstance(shard, StreamShard):
            shard.shards, shard.kept = config.workers // self.method.ranks_per_shard, 2 * config.accumulate
        return balanced(shard, self.config, self.data) if self.config.balance_classes else shard


@counting_safely()
def prepare(
    given: Config, cache: DataCache | None = None, told: ServersTest | None = None, memo: Memo | None = None
) -> Plan:
    """Check a config. It starts no thread and does not touch CUDA, so that the process can still fork."""
    config, memo = settle(with_defaults_of_its_format(with_usable_transport(given))), memo or Memo()
    _check_machine(config)
    attacks = choose_attacks(config)
    chosen = {key: _choose(config, key) for key in _SINGLE_KEYS}
    method = _method(config.model_copy(update={"loss": chosen["loss"].plugin}), chosen["method"])
    config = with_round_f(config, method)
    chain, merge = worker_chain(config, method), model_chain(config)
    _check_trusted_row(config, method, chain)
    check_labels_are_used(config, attacks, method)
    codec = _codec(config, chosen["compress"], method)
    _check_optimizer(config)
    resolved = {key: choice.plugin for key, choice in chosen.items()} | {"attack": resolved_attack(config, attacks)}
    listed = {
        key: tuple(_located(registry, plugin, key, config) for plugin in getattr(config, key))
        for key, registry in (("metrics", METRICS), ("callbacks", CALLBACKS))
    }
    config = config.model_copy(update=resolved | listed | {"rule": chain.plugins, "model_rule": merge.plugins})
    config_data(config)
    for callback in config.callbacks:
        check_callback(config, callback)
    with torch_threads(1):
        loss = build_loss(chosen["loss"])
        data = load_data(config, chosen["data"], loss.task == "regression", {} if cache is None else cache, told)
        if config.audit and not data.is_stream:
            check_auditable(config, method, chain, has_private_data=data.train is None)
        dealing = partial(deal, config, data, chosen["split"], config.workers // method.ranks_per_shard)
        shares, validation = memo("shares", config, ["optimizer"], dealing)
        check_root_size(chain, data, validation)
        config = config.model_copy(update={"batch": batch_of(given, data)})
        config = config.model_copy(update={"steps": steps_of(config, shares, method), "epochs": None})
        building = partial(build_learner, config, data, chosen["model"], loss, method)
        learner = memo("model", config, ["optimizer", "split"], building)
        config, learner = with_scaled_targets(given, config, data, learner, loss)
        config, build_optimizer = with_optimizer(config, learner.model)
        optimizer, schedule = build_optimizer(learner.model), schedule_of(config, method.workers_optimize)
        config = with_one_momentum(config, optimizer, schedule)
        if config.balance_classes:
            check_balancing(config, data, shares, learner)
        metrics = build_metrics(config, data, learner, method)
        goal = goal_of(config, data, learner, method, metrics)
        job = Job(config, chain, data, shares, learner, build_optimizer, schedule, partial(new_meters, metrics))
        if config.audit:
            check_repeatable(job)
        if (settled := method.settle(job)) is not method and is_dataclass(settled):
            decided = replace(chosen["method"], arguments=asdict(settled)).plugin
            job = replace(job, config=config.model_copy(update={"method": decided}))
        facts = model_facts(job, settled, validation)
        campaigns = campaigns_of(job, settled, attacks, facts)
    warn_if_no_worker_is_spare(config, chain, settled)
    return Plan(job, merge, settled, campaigns, facts, validation, chosen["server_attack"], goal, codec)


def check_built_in(config: Config) -> None:
    """Check the names and options that need neither the data nor the user's files, which may be elsewhere."""
    for key in _SINGLE_KEYS:
        if ":" not in getattr(config, key).name:
            _choose(config, key)
    for place, attack in enumerate(config.attacks):
        if ":" not in attack.name:
            choose_attack(config, place)
    if not any(":" in stage.name for stage in config.rule):
        method = None if ":" in config.method.name else _choose(config, "method")()
        worker_chain(config if method is None else with_round_f(config, method), None)
    if ":" not in config.optimizer.name:
        _check_optimizer(config)


def check_names(config: Config) -> None:
    """Check every plug-in's name and options, whatever the number of workers."""
    for key in _SINGLE_KEYS:
        _choose(config, key)
    choose_attacks(config)
    Chain.build(config.rule, config.f, "rule", config._folders)
    _check_optimizer(config)


def _check_optimizer(config: Config) -> None:
    """What `auto` stands for is known only once the model is built."""
    if not config.optimizer.is_named("auto"):
        resolve_optimizer(config.optimizer, config._folders)


def _choose(config: Config, key: str) -> ChosenPlugin:
    return choose(REGISTRY_OF_KEY[key], getattr(config, key), key, config._folders)


def _located(registry: Registry, plugin: Plugin, key: str, config: Config) -> Plugin:
    return plugin if plugin.is_named("accuracy") else choose(registry, plugin, key, config._folders).plugin


def _check_machine(config: Config) -> None:
    choose_device(config.device)
    if config.transport == "rpc":
        check_torch()
    for key, package in (("tensorboard", "tensorboard"), ("prometheus", "prometheus_client")):
        if getattr(config, key) and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run: pip install {package}")


def _method(config: Config, choice: ChosenPlugin) -> Method:
    method, name = choice(), config.method.name
    if not isinstance(method, Method):
        raise InputError(f"method {name} is not a training method. See `quorumsgd list methods`.")
    for key, (wanted, reason) in method.needs.items():
        if (value := getattr(config, key)) != wanted:
            value, wanted = (str(each).lower() if isinstance(each, bool) else each for each in (value, wanted))
            raise InputError(f"{key} is {value}, but in method {name} {reason}. Set {key} to {wanted}.")
    if config.servers > 1 and method.single_server:
        raise InputError(f"method {name} needs a single server, since {method.single_server}. Set servers to 1.")
    if config.workers % (size := method.ranks_per_shard):
        raise Infeasible(
            f"method {name} puts workers in groups of {size}, but workers is {config.workers}. "
            f"Set workers to a multiple of {size}."
        )
    return method


def _codec(config: Config, choice: ChosenPlugin, method: Method) -> Codec | None:
    codec, name = choice(), config.compress.name
    if codec is None and choice.entry.built_in:
        return None
    if not isinstance(codec, Codec):
        raise InputError(f"compress {name} is not a codec. See `quorumsgd list codecs`.")
    if method.incompressible:
        raise InputError(f"compress is {name}, but in method {config.method.name} {method.incompressible}. Remove it.")
    if config.wire != "float32":
        raise InputError(f"compress is {name}, and wire is {config.wire}. A codec rounds already, so remove one.")
    if config.audit:
        raise InputError(
            f"audit cannot check replies under compress: {name}. A code jumps when a row changes in its last bit, so "
            "an allowance for other hardware would let a liar through.\nRemove one; wire: bfloat16 can be audited."
        )
    if codec.is_sparse and config.optimizer.options.get("momentum"):
        log.warning(
            f"compress {name} leaves most of each row many rounds old, and with the optimizer's momentum the run may "
            "blow up. Use int4, or sgd without momentum."
        )
    return codec


def _check_trusted_row(config: Config, method: Method, chain: Chain) -> None:
    if chain.root_size and not method.has_trusted_row:
        raise InputError(
            f"rule {chain.name} needs a trusted row, and the server of {config.method.name} has none. Use median."
        )
