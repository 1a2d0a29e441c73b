import logging
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from quorumsgd.compute.batched import example_gradients
from quorumsgd.errors import InputError, cause
from quorumsgd.hardware.devices import move
from quorumsgd.messages import ROW
from quorumsgd.methods.base import Job, Question, RoundContext, Site
from quorumsgd.methods.d_rr import DistributedReshuffling, common_length
from quorumsgd.registry import METHODS
from quorumsgd.streams import torch_stream
from quorumsgd.task import Form, Result, State, Task
from quorumsgd.traits import Trait

log = logging.getLogger("quorumsgd")


@METHODS.register("cd_grab")
@dataclass(frozen=True, kw_only=True)
class CoordinatedGradientBalancing(DistributedReshuffling):
    """The server reorders each worker's samples for the next epoch, so that their gradients' errors cancel early."""

    coordinated: bool | Literal["auto"] = "auto"

    defaults = {"loaders": 0}
    traits = DistributedReshuffling.traits.changed(
        needs={
            Trait.ONE_SERVER: "the server holds each worker's order",
            Trait.ONE_BATCH: "each example's gradient is sent",
            Trait.NO_AUTOCAST: "it takes each example's gradient under vmap",
            Trait.UNCOMPILED: "it takes each example's gradient under vmap",
            Trait.NO_LOADERS: "the server chooses each batch",
        },
        lacks={Trait.ONE_POINT: "each example has a gradient of its own"},
    )

    def settle(self, job: Job) -> Self:
        config = job.config
        if config.batch % 2:
            raise InputError(f"method cd_grab balances pairs, but batch is {config.batch}. Set it to an even number.")
        if job.initial.statistics:
            raise InputError(
                f"method cd_grab needs each example's gradient, and model {config.model.name} has running statistics "
                f"({job.initial.statistics[0]}) that tie a batch together. Use GroupNorm in place of BatchNorm."
            )
        may_be_misled = bool(config.f) and not config.pools_shards
        if self.coordinated is True and may_be_misled:
            log.warning("method.coordinated is true, so one liar can spoil every worker's order. Set it to auto.")
        super().settle(job)
        return replace(self, coordinated=not may_be_misled) if self.coordinated == "auto" else self

    def forms(self, job: Job) -> dict[str, Form]:
        return {"pairs": Form({ROW: job.initial.size, "differences": job.config.batch // 2 * job.initial.size}, (ROW,))}

    def round(self, context: RoundContext, step: int) -> dict[str, float]:
        config, size = context.job.config, context.learner.size
        state = context.state or self._first_state(context.job)
        start = (step - 1) * config.batch % state["order"].shape[1]
        places = {
            rank: {"places": order[start : start + config.batch].clone()} for rank, order in enumerate(state["order"])
        }
        (replies,) = context.ask(step, Question("pairs", context.learner.snapshot(), own=places))
        context.update(context.aggregate(replies, step), step)
        matrix = replies.matrix("differences")
        differences = {rank: move(matrix[rank], "cpu").view(-1, size) for rank in replies.ranks.tolist()}
        context.state = balanced(state, start, config.batch, differences)
        return {"loss": replies.median("loss")}

    def handle(self, site: Site, task: Task, state: State) -> Result:
        site.learner.load(task.tensors)
        batch = site.shard.fetch(site.shard.indices[task.tensors["places"].numpy()], task.step - 1)
        try:
            rows, loss = example_gradients(site.learner, batch, site.shard.dropout_seed(task.step))
        except RuntimeError as error:
            raise InputError(f"cd_grab runs the model under torch.func.vmap, which gave {cause(error)}") from error
        row = torch.cat([rows.mean(dim=0), (rows[::2] - rows[1::2]).view(-1)])
        return Result({ROW: row}, {"loss": loss})

    def _first_state(self, job: Job) -> State:
        ranks, length = range(job.config.workers), common_length(job)
        order = torch.stack(
            [torch.randperm(length, generator=torch_stream(job.config.seed, "order", r)) for r in ranks]
        )
        return first_state(order, job.initial.size, bool(self.coordinated))


def first_state(order: Tensor, size: int, coordinated: bool) -> State:
    sums = torch.zeros(1 if coordinated else len(order), size, dtype=torch.float64)  # a liar's rows overflow float32
    return {"order": order, "next_order": order.clone(), "sums": sums}


def balanced(state: State, start: int, batch: int, differences: dict[int, Tensor]) -> State:
    """Place the pairs of one batch in the next orders. A rank without differences has them all zero."""
    order, following, sums = state["order"].numpy(), state["next_order"].numpy().copy(), state["sums"].clone()
    swapped = np.zeros((len(order), batch // 2), bool)
    for pair in range(batch // 2):
        for rank in sorted(differences):
            total, difference = sums[rank % len(sums)], differences[rank][pair].double()
            swapped[rank, pair] = swap = bool(total @ difference > 0)
            total.add_(difference, alpha=-1 if swap else 1)
    first, second = order[:, start : start + batch : 2], order[:, start + 1 : start + batch : 2]
    places = start // 2 + np.arange(batch // 2)
    following[:, places], following[:, -1 - places] = np.where(swapped, second, first), np.where(swapped, first, second)
    if start + batch == order.shape[1]:
        return first_state(torch.from_numpy(following), sums.shape[1], len(sums) == 1)
    return {"order": state["order"], "next_order": torch.from_numpy(following), "sums": sums}
