"""A checked job with all of its parts built, from which each process takes what it needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.chain import Chain
from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.compute.ballots import VoteRules
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.model_facts import ModelFacts
from quorumsgd.config.schema import Resolved
from quorumsgd.data.samples import Data, Indices, Samples
from quorumsgd.data.shard import Shard
from quorumsgd.data.stream import Stream, StreamShard
from quorumsgd.errors import InputError
from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import plain_op
from quorumsgd.methods.base import Job, Method
from quorumsgd.plan.balancing import drawn_by_class
from quorumsgd.plan.voting import (
    PLAIN_CHAIN,
    cut_held_out,
    foresight,
    may_score_at_sites,
    part_cut_from_shards,
)
from quorumsgd.record.best import Goal
from quorumsgd.task import Spec
from quorumsgd.traits import Trait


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
    defence: str  # which runs and why, in words
    vote_rules: VoteRules | None
    own_data: Mapping[str, str] = field(default_factory=dict)  # fingerprints of the private data on this host
    _last_loaded: dict[int, Samples] = field(default_factory=dict)  # so that a site's two models share its samples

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
        is_private = self.data.train is None and not self.data.is_stream
        return is_private and self.method.traits.offers(Trait.ANY_SIZES)

    @property
    def learner(self) -> Learner:
        return self.job.initial

    @property
    def rows_per_round(self) -> int:
        return self.method.rows_per_round(self.config.workers)

    @property
    def keeps_only_asked_rows(self) -> bool:
        """A codec has an estimate for every worker anyway."""
        return self.method.draws_workers(self.config.workers) and self.codec is None

    @property
    def has_running_mean(self) -> bool:
        """Whether rows that travel in pieces are added up as they come."""
        return self.config.pools_shards and self.codec is None

    @property
    def is_plain(self) -> bool:
        return self.chain is PLAIN_CHAIN

    @cached_property
    def plain(self) -> "Plan | None":
        """Under a vote, the plan of the plain model. This one is then the guarded model's."""
        if self.vote_rules is None or self.is_plain:
            return None
        campaigns = self.campaigns.against_plain_model(PLAIN_CHAIN, foresight(self.job, self.shard, self.vote_rules))
        return replace(self, job=replace(self.job, chain=PLAIN_CHAIN), campaigns=campaigns)

    @property
    def for_each_model(self) -> list["Plan"]:
        return [self] if self.plain is None else [self, self.plain]

    @property
    def scores_at_sites(self) -> bool:
        has_samples = self.data.own_test is not None or part_cut_from_shards(self.config, self.data) is not None
        return self.method.is_joined or (has_samples and may_score_at_sites(self.method))

    @cached_property
    def spec(self) -> Spec:
        forms = self.method.forms(self.job)
        if self.config.votes:
            forms = forms | {plain_op(op): form for op, form in forms.items()}
        return Spec(self.config.workers, self.config.seed, forms, self.learner.dtype)

    @cached_property
    def plain_link(self) -> PlainLink:
        return PlainLink(self.spec, torch.bfloat16 if self.config.wire == "bfloat16" else self.spec.dtype)

    def shard(self, rank: int) -> Shard:
        config, number = self.config, rank // self.method.ranks_per_shard
        if self.data.private is None:
            samples, indices = self.data.train, self.job.shares[number]
        else:
            samples = self._own_samples(number)
            indices = np.arange(len(samples or ()))
        if not samples:
            raise InputError(f"data {config.data.name} has no training samples for worker {rank}. Give it some.")
        indices, held_out = cut_held_out(self.job, samples, indices, number)
        shard = Shard(samples, indices, config.batch, config.seed, number, held_out=held_out)
        if isinstance(samples, Stream):
            if config.weigh_sites == "size":
                raise InputError(f"the data of worker {rank} is a stream, and has no size. Set weigh_sites to equal.")
            shard = StreamShard(samples, indices, config.batch, config.seed, number)
            shard.shards = config.workers // self.method.ranks_per_shard
            shard.kept = 2 * config.accumulate
        return drawn_by_class(shard, self.job)

    def _own_samples(self, number: int) -> Samples:
        assert self.data.private is not None
        samples = self._last_loaded.pop(number, None) or self.data.private(number)
        if self.plain is not None:
            self._last_loaded.clear()
            self._last_loaded[number] = samples
        return samples
