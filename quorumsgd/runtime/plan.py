"""Everything that can be known before training: each plug-in is found, checked and built here, and nothing starts."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.base import Attack, Setting
from quorumsgd.attacks.custom import build_attack
from quorumsgd.config.consistency import copies_needed, settle
from quorumsgd.config.load import config_data
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Data, Indices
from quorumsgd.data.shard import Shard
from quorumsgd.data.user import as_data
from quorumsgd.devices import choose_device, torch_threads
from quorumsgd.errors import InputError, QuorumError, cause
from quorumsgd.methods.base import Method
from quorumsgd.methods.learner import Learner
from quorumsgd.optim.optimizer import OptimizerFactory, resolve_optimizer
from quorumsgd.registry import ATTACKS, DATASETS, LOSSES, METHODS, MODELS, SCHEDULES, SERVER_ATTACKS, SPLITS, Entry
from quorumsgd.runtime.fitting import build_learner, loss_function
from quorumsgd.streams import derive_seed, numpy_stream, user_stream
from quorumsgd.transport.agent import check_torch

log = logging.getLogger("quorumsgd")

_REGISTRY_OF = {
    "attack": ATTACKS,
    "method": METHODS,
    "model": MODELS,
    "loss": LOSSES,
    "data": DATASETS,
    "split": SPLITS,
    "schedule": SCHEDULES,
    "server_attack": SERVER_ATTACKS,
}


@dataclass(frozen=True)
class Choice:
    """A plug-in that was found, with its checked options."""

    key: str
    entry: Entry
    arguments: Mapping[str, Any]

    def __call__(self, **supplied: Any) -> Any:
        try:
            return self.entry.call(self.arguments, **supplied)
        except QuorumError:
            raise
        except Exception as error:
            raise InputError(f"{self.key} {self.entry.name} failed with {cause(error)}") from error

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.entry.name, self.entry.spelled_out(self.arguments))


@dataclass(frozen=True)
class Plan:
    config: Config  # resolved: nothing in it is left to a default
    chain: Chain
    model_chain: Chain
    method: Method
    attack: Attack
    setting: Setting
    data: Data
    shares: list[Indices]  # each worker's samples, unless each has its own data
    learner: Learner  # the initial model, on the CPU
    optimizer: OptimizerFactory
    schedule: Callable[[int], float]
    server_attack: Callable[..., Tensor]

    def shard(self, rank: int) -> Shard:
        samples = self.data.train if self.data.private is None else self.data.private(rank)
        if not samples:
            raise InputError(f"data {self.config.data.name} has no training samples for worker {rank}. Give it some.")
        indices = self.shares[rank] if self.data.private is None else np.arange(len(samples))
        return Shard(samples, indices, self.config.batch, self.config.seed, rank)


def prepare(config: Config) -> Plan:
    """Check a config. It starts no thread and does not touch CUDA, so that the process can still fork."""
    config = settle(config)
    _check_machine(config)
    chosen = {key: _choose(config, key) for key in _REGISTRY_OF}
    chain, model_chain = _worker_chain(config), _model_chain(config)
    optimizer, build_optimizer = resolve_optimizer(config.optimizer, config._folders)
    resolved = {key: choice.plugin for key, choice in chosen.items()}
    config = config.model_copy(
        update=resolved | {"rule": chain.plugins, "model_rule": model_chain.plugins, "optimizer": optimizer}
    )
    config_data(config)
    with torch_threads(1):
        data = _load_data(config, chosen["data"])
        shares = _deal(config, data, chosen["split"], chain)
        learner = build_learner(config, data, chosen["model"], loss_function(chosen["loss"].entry, chosen["loss"]))
        build_optimizer(learner.parameters)
        attack = build_attack(chosen["attack"].entry, chosen["attack"].arguments)
        attackers, has_buffers = config.attackers or 0, bool(learner.buffer_names)
        setting = Setting(config.workers, attackers, config.f, chain, data, config.seed, config.deadline, has_buffers)
        if attackers and (harmless := attack.check(setting)):
            log.warning(f"attack {config.attack.name} changes next to nothing: {harmless}")
    method = chosen["method"]()
    if not isinstance(method, Method):
        raise InputError(f"method {config.method.name} is not a training method. Set method to sgd.")
    schedule = schedule_of(config)
    schedule(0)
    return Plan(
        config,
        chain,
        model_chain,
        method,
        attack,
        setting,
        data,
        shares,
        learner,
        build_optimizer,
        schedule,
        chosen["server_attack"],
    )


def check_built_in(config: Config) -> None:
    """Check the names and options that need neither the data nor the user's files, which may be elsewhere."""
    for key in _REGISTRY_OF:
        if ":" not in getattr(config, key).name:
            _choose(config, key)
    if not any(":" in stage.name for stage in config.rule):
        _worker_chain(config)
    if ":" not in config.optimizer.name:
        resolve_optimizer(config.optimizer)


def schedule_of(config: Config) -> Callable[[int], float]:
    choice = _choose(config, "schedule")
    return lambda done: float(choice(done=done, total=config.steps))


def _choose(config: Config, key: str) -> Choice:
    plugin: Plugin = getattr(config, key)
    entry = _REGISTRY_OF[key].find(plugin.name, key, config._folders)
    return Choice(key, entry, entry.read(plugin.options, key, config._folders))


def _check_machine(config: Config) -> None:
    choose_device(config.device)
    if config.transport == "rpc":
        check_torch()
    for key, package in (("tensorboard", "tensorboard"), ("prometheus", "prometheus_client")):
        if getattr(config, key) and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run: pip install {package}")


def _worker_chain(config: Config) -> Chain:
    workers, f = config.workers, config.f
    chain = Chain.build(config.rule, f, "rule", config._folders)
    if workers < (least := chain.min_rows(f)):
        raise InputError(
            f"rule {chain.name} with f={f} needs at least {least} workers{chain.bound_note()}, "
            f"but workers is {workers}.\nSet workers to {least} or more{chain.smaller_f(workers, f)}."
        )
    chain.check(workers, f)
    return chain


def _model_chain(config: Config) -> Chain:
    chain = Chain.build(config.model_rule, config.f_servers, "model_rule", config._folders)
    if chain.root_size or chain.rule.keeps_state:
        raise InputError(f"model_rule {chain.name} needs state or trusted data, and a merge has neither. Use median.")
    copies, least = copies_needed(config), chain.min_rows(config.f_servers)
    if config.servers > 1:
        if copies < least:
            raise InputError(
                f"model_rule {chain.name} with f_servers={config.f_servers} needs {least} copies, and a merge may have "
                f"only {copies}.\nSet servers to {least + config.f_servers} or more, or model_rule to median."
            )
        chain.check(copies, config.f_servers)
    return chain


def _load_data(config: Config, source: Choice) -> Data:
    def load(rank: int | None) -> Any:
        with user_stream(derive_seed(config.seed, "data")):
            return source(rank=rank, regression=config.loss.name in ("mse", "l1"))

    return as_data(load, config.data.name, private="rank" in source.entry.parameters)


def _deal(config: Config, data: Data, split: Choice, chain: Chain) -> list[Indices]:
    if not len(data.test):
        raise InputError(f"data {config.data.name} has no test samples. Give it at least one.")
    count = 0 if data.train is None else len(data.train)
    if chain.root_size > count:
        raise InputError(
            f"rule {chain.name} takes root_size={chain.root_size} training samples, and the server has {count}. "
            "Lower rule.root_size, or use another rule."
        )
    if data.train is None:
        if split.entry.name != "iid":
            raise InputError(f"split is {split.entry.name}, but each worker has its own data. Remove split.")
        return []
    if count < config.workers:
        raise InputError(
            f"workers is {config.workers}, but data has {count} training samples. Set workers to {count} or less."
        )
    if "labels" in split.entry.parameters and data.train.labels is None:
        raise InputError(f"split {split.entry.name} goes by class, and the data has no class labels. Set split to iid.")
    labels = data.train.labels
    dealt = split(count=count, labels=labels, workers=config.workers, rng=numpy_stream(config.seed, "split"))
    shares = [np.asarray(share, np.int64) for share in dealt]
    if len(shares) != config.workers or not all(len(s) and s.min() >= 0 and s.max() < count for s in shares):
        raise InputError(f"split {split.entry.name} must return {config.workers} non-empty lists of sample numbers.")
    return shares
