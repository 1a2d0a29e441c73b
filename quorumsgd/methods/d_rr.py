import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Job
from quorumsgd.methods.sgd import Sgd
from quorumsgd.registry import METHODS
from quorumsgd.streams import numpy_stream
from quorumsgd.traits import Trait

log = logging.getLogger("quorumsgd")


@METHODS.register("d_rr")
@dataclass(frozen=True, kw_only=True)
class DistributedReshuffling(Sgd):
    """`sgd` with all shares cut to one length, so that all workers reshuffle together. The baseline of `cd_grab`."""

    serves_vote = False
    traits = Sgd.traits.changed(
        needs={Trait.SERVER_DATA: "it cuts all shares to one length"},
        lacks={
            Trait.DRAWS_BY_CLASS: "an epoch has each example once",
            Trait.ANY_SIZES: "",
            Trait.WEIGHTS: "it cuts all shares to one length",
        },
    )

    def settle(self, job: Job) -> Self:
        config = job.config
        length = common_length(job)
        if not length:
            least = min(map(len, job.shares))
            raise InputError(
                f"method {config.method.name} needs a whole batch in each share, and one has {least} examples. "
                f"Set batch to {least} or less, or use a more even split."
            )
        total = sum(map(len, job.shares))
        log.info(
            f"each share is cut to {length:,} examples, which drops {total - length * len(job.shares):,} of {total:,}. "
            f"An epoch is {length // config.batch} steps."
        )
        return self

    def cut(self, job: Job, shard: Shard) -> Shard:
        shuffled = numpy_stream(shard.seed, "cut", shard.rank).permutation(shard.indices)
        return replace(shard, indices=np.resize(shuffled, common_length(job)))


def common_length(job: Job) -> int:
    return min(map(len, job.shares)) // job.config.batch * job.config.batch
