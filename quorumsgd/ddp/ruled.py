"""A rule on whole gradients, in place of DDP's average."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.chain import Chain, TooManyUnusable
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.aggregators.rows import Rows
from quorumsgd.aggregators.stamp import check_stamp, stamp
from quorumsgd.ddp.exchange import Exchange
from quorumsgd.ddp.ranks import Ranks
from quorumsgd.errors import InputError
from quorumsgd.messages import prefixed, section
from quorumsgd.ps.suspicion import REJECTED, evidence
from quorumsgd.ps.tallies import Tally

FORMAT = 1


class RuledBuckets:
    """All ranks hold the same `weights`, `suspicion` and `suspects`."""

    def __init__(self, model: DistributedDataParallel, ranks: Ranks, chain: Chain, f: int, seed: int) -> None:
        _check_is_dense_and_real(model)
        self._exchange = Exchange(reduced_parameters(model), model.process_group)
        self._ranks, self._chain, self._f = ranks, chain, f
        self._reducer = Reducer(chain, seed)
        self._tallies = [Tally() for _ in range(ranks.n)]
        self._waiting: list[tuple[GradBucket, Future[Tensor]]] = []
        self.steps = 0
        self.weights: Tensor | None = None  # each rank's share of the last result, if the rule gives one
        self.have_batches = self.were_kept = np.ones(ranks.n, bool)  # in the last step

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_waiting": []}

    @property
    def suspicion(self) -> list[float]:
        """From 0 to 1, by rank."""
        return [tally.difference for tally in self._tallies]

    @property
    def suspects(self) -> list[int]:
        """By their ranks in the whole job."""
        tallies = zip(self._exchange.global_ranks, self._tallies, strict=True)
        return [rank for rank, each in tallies if each.stands_apart]

    def state_dict(self) -> dict[str, Tensor]:
        """Return tensors alone, so that safetensors and `torch.load` take it. It calls no other rank."""
        state = {
            **stamp(FORMAT, self._owner()),
            "steps": torch.tensor(self.steps),
            "judged": torch.tensor([tally.judged for tally in self._tallies]),
            "signs": torch.tensor([tally.signs for tally in self._tallies], dtype=torch.float64),
        }
        return state | prefixed("rule", self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        check_stamp(state, FORMAT, self._owner(), self._ranks.caller, {"steps", "judged", "signs"})
        self.steps = int(state["steps"])
        self._tallies = [
            Tally(judged=judged, signs=signs)
            for judged, signs in zip(state["judged"].tolist(), state["signs"].tolist(), strict=True)
        ]
        self._reducer.load_state_dict(section("rule", state))

    def _owner(self) -> str:
        exchange = self._exchange
        whose = f"rank {exchange.rank} of " if self._chain.rule.state_has_columns else ""
        return f"rule {self._chain.name} on {whose}{exchange.n} ranks with {exchange.d:,} parameters"

    def reduce(self, bucket: GradBucket, model: DistributedDataParallel) -> Future[Tensor]:
        """Every bucket's result waits for the last, since a rule judges whole gradients."""
        if bucket.index() == 0:
            self._exchange.begin()
            self._waiting = []
        future: Future[Tensor] = Future(devices=[bucket.buffer().device] if bucket.buffer().is_cuda else None)
        self._waiting.append((bucket, future))
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            self._exchange.add(parameter, gradient)
        if bucket.is_last():
            self._exchange.share(self._aggregate(self._exchange.matrix(), self._live_ranks(model)))
            for each, result in self._waiting:
                for parameter, gradient in zip(each.parameters(), each.gradients(), strict=True):
                    self._exchange.result_for(parameter, gradient)
                result.set_result(each.buffer())
        return future

    def _aggregate(self, matrix: Tensor, live: Indices) -> Tensor:
        self.steps += 1
        self.have_batches = self.were_kept = np.isin(np.arange(len(matrix)), live)
        result = self._result(matrix, live)
        if result is None:
            self.weights = None
            self._warn("too many", f"too many ranks have non-finite gradients for f={self._f}, so the result is NaN.")
            return torch.full_like(matrix[0], math.nan)  # as in plain DDP, so that a GradScaler skips the step
        self._reducer.commit(result)
        self.weights = None if result.weights is None else torch.from_numpy(result.weights)
        assert result.rows is not None
        self.were_kept = np.isin(np.arange(len(matrix)), result.rows)
        signs = evidence(
            matrix, result.rows, replace(result, vector=result.vector.to(Rows.of(matrix).dtype)), self._exchange
        )
        for rank in live.tolist():
            self._tallies[rank].judge(signs.get(rank, REJECTED))
            if rank not in signs:
                whose = f"the gradient of rank {self._exchange.global_ranks[rank]}"
                self._warn(f"{rank} left out", f"{whose} is not finite, and is left out.")
        for rank in self.suspects:
            self._warn(f"{rank} suspect", f"rank {rank} is suspect: its gradients stand apart from the others'.")
        return result.vector if len(live) == len(matrix) else result.vector * (len(live) / len(matrix))  # as DDP does

    def _live_ranks(self, model: DistributedDataParallel) -> Indices:
        """Under `join`, a rank that has run out of batches sends zeros, and a few such would outvote the rest."""
        exchange = self._exchange
        if model._join_config.enable:
            is_live = exchange.sum(np.eye(exchange.n)[exchange.rank] * exchange.has_gradient())
            if is_live.any():
                return np.flatnonzero(is_live)
        return np.arange(exchange.n)

    def _result(self, matrix: Tensor, live: Indices) -> Aggregate | None:
        """There is none if more than f gradients are not finite."""
        most = min(self._f, (len(live) - 1) // 2)
        f = self._chain.highest_f(len(live), most) or 0
        if f < self._f:
            self._warn(f"f={f}", f"only {len(live)} ranks have batches left, so f is lowered to {f}.")
        context = replace(self._reducer.context(self.steps), slices=self._exchange)
        with suppress(TooManyUnusable):
            result = self._reducer.reduce(matrix, f, context, live)
            if result.rows is not None and len(live) - len(result.rows) <= f:
                return result
        return None

    def _warn(self, topic: str, text: str) -> None:
        self._ranks.warn_once(topic, self.steps, text)


def reduced_parameters(model: DistributedDataParallel) -> list[Tensor]:
    named = model.module.named_parameters()
    return [each for name, each in named if each.requires_grad and name not in model.parameters_to_ignore]


def _check_is_dense_and_real(model: DistributedDataParallel) -> None:
    for name, module in model.module.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise InputError(f"layer {name} has sparse gradients, and a rule needs dense ones. Set sparse=False.")
    if any(each.is_complex() for each in reduced_parameters(model)):
        raise InputError("the model has complex parameters, and a rule needs real ones. Keep the two parts apart.")
