"""Loads the data, holds some out for validation, and deals the rest to the workers."""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Data, Indices, ServersTest
from quorumsgd.data.target_moments import target_moments
from quorumsgd.data.user import as_data
from quorumsgd.errors import InputError
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.streams import derive_seed, numpy_stream, user_stream

DataCache = dict[str, Data]  # the data that was loaded last, for a caller that prepares many configs


def load_data(
    config: Config, source: ChosenPlugin, regression: bool, cache: DataCache, told: ServersTest | None
) -> Data:
    def load(rank: int | None) -> Any:
        with user_stream(derive_seed(config.seed, "data")):
            return source(rank=rank, regression=regression, servers_test=told)

    may_draw = not source.entry.built_in or source.entry.traits.get("draws")
    key = repr((source.plugin, config.seed if may_draw else None, regression, told))
    if key not in cache:
        cache.clear()
        data = as_data(load, config.data.name, "rank" in source.entry.parameters, regression, told)
        if told:
            data = replace(data, test_digest=told.digest, target_moments=told.target_moments)
        elif regression and data.classes is None:
            data = replace(data, target_moments=target_moments(data.train or data.test))
        cache[key] = data
    return cache[key]


def deal(config: Config, data: Data, split: ChosenPlugin, shards: int) -> tuple[list[Indices], Indices]:
    """Return the samples of each shard, and those for validation."""
    if not len(data.test):
        raise InputError(f"data {config.data.name} has no test samples. Give it at least one.")
    if data.is_stream:
        _check_suits_a_stream(config, split)
    kept, held_out = _hold_out(config, data)
    count = len(kept)
    if data.train is None:
        if not split.entry.traits.get("suits_private_data"):
            raise InputError(f"split is {split.entry.name}, but each worker has its own data. Remove split.")
        return [], held_out
    if count < shards:
        raise InputError(
            f"workers is {config.workers}, but data has {count} training samples. Set workers to {count} or less."
        )
    if "labels" in split.entry.parameters and data.train.labels is None:
        raise InputError(f"split {split.entry.name} goes by class, and the data has no class labels. Set split to iid.")
    labels = None if data.train.labels is None else data.train.labels[kept]
    dealt = split(count=count, labels=labels, workers=shards, rng=numpy_stream(config.seed, "split"))
    shares = [np.asarray(share, np.int64) for share in dealt]
    if len(shares) != shards or not all(len(s) and s.min() >= 0 and s.max() < count for s in shares):
        raise InputError(f"split {split.entry.name} must return {shards} non-empty lists of sample numbers.")
    return [kept[share] for share in shares], held_out


def check_root_size(chain: Chain, data: Data, held_out: Indices) -> None:
    if chain.root_size > (count := len(data.train or ()) - len(held_out)):
        raise InputError(
            f"rule {chain.name} takes root_size={chain.root_size} training samples, and the server has {count}. "
            "Lower rule.root_size, or use another rule."
        )


def _check_suits_a_stream(config: Config, split: ChosenPlugin) -> None:
    unfit = [key for key in ("validation", "audit", "balance_classes", "epochs") if getattr(config, key)]
    if unfit := unfit + ["split"] * (not split.entry.traits.get("suits_private_data")):
        raise InputError(
            f"{unfit[0]} needs samples by number, and data {config.data.name} is a stream. "
            "Remove it, or give the data __len__ and __getitem__."
        )


def _hold_out(config: Config, data: Data) -> tuple[Indices, Indices]:
    everything = np.arange(0 if data.train is None else len(data.train))
    if not config.validation:
        return everything, everything[:0]
    if data.train is None:
        raise InputError("validation is set, but each worker has its own data, so none can be held out. Set it to 0.")
    shuffled = numpy_stream(config.seed, "validation").permutation(everything)
    count = max(1, round(config.validation * len(everything)))
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])
