"""Loads the data, holds some out for validation, and deals the rest to the workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.plugin import Plugin
from quorumsgd.data.pretrained import Pretrained
from quorumsgd.data.samples import Data, Indices
from quorumsgd.data.survey.functions import FunctionSites
from quorumsgd.data.survey.sites import Sites
from quorumsgd.data.target_moments import target_moments
from quorumsgd.data.user import as_data
from quorumsgd.errors import InputError
from quorumsgd.plan.chosen_plugin import ChosenPlugin
from quorumsgd.streams import derive_seed, numpy_stream, user_stream

DataCache = dict[str, Data]  # the data that was loaded last, for a caller that prepares many configs


@dataclass(frozen=True)
class DealOptions:
    data: Plugin
    workers: int
    validation: float
    seed: int


def load_data(
    source: ChosenPlugin,
    seed: int,
    regression: bool,
    facts: Pretrained | None,
    cache: DataCache,
    survey: Callable[[Sites], Data],
    asked: object,
) -> Data:
    """`asked` is all else that the result of a survey depends on."""

    def load(rank: int | None) -> Any:
        with user_stream(derive_seed(seed, "data")):
            return source(rank=rank, regression=regression, pretrained_facts=facts)

    may_draw = not source.entry.built_in or source.entry.traits.get("draws")
    key = repr((source.plugin, seed if may_draw else None, regression, facts))
    private_key = repr((key, asked))
    if key in cache or private_key in cache:
        return cache.get(key) or cache[private_key]
    cache.clear()
    name = source.entry.name
    loaded = FunctionSites(load, name, regression) if "rank" in source.entry.parameters else load(None)
    if isinstance(loaded, Sites):
        return cache.setdefault(private_key, replace(survey(loaded), pretrained=facts))
    data = loaded if isinstance(loaded, Data) else as_data(loaded, name, regression)
    if regression and data.classes is None:
        data = replace(data, target_moments=target_moments(data.train or data.test))
    return cache.setdefault(key, replace(data, pretrained=facts))


def deal(config: DealOptions, data: Data, split: ChosenPlugin, shards: int) -> tuple[list[Indices], Indices]:
    """Return the samples of each shard, and those for validation."""
    if not len(data.test):
        raise InputError(f"data {config.data.name} has no test samples. Give it at least one.")
    if data.train is None:
        return [], np.arange(0)
    kept, held_out = _hold_out(len(data.train), config.validation, config.seed)
    count = len(kept)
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
    count = len(data.train or ()) - len(held_out)
    if chain.root_size > count:
        raise InputError(
            f"rule {chain.name} takes root_size={chain.root_size} training samples, and the server has {count}. "
            "Lower rule.root_size, or use another rule."
        )


def _hold_out(samples: int, share: float, seed: int) -> tuple[Indices, Indices]:
    everything = np.arange(samples)
    if not share:
        return everything, everything[:0]
    shuffled = numpy_stream(seed, "validation").permutation(everything)
    count = max(1, round(share * samples))
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])
