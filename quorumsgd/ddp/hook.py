"""`quorumsgd.ddp_hook`: a rule in place of DDP's average."""

import json
import logging
import math
import weakref
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.aggregators.api import chain_of, whole_number
from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.chain import Chain, TooManyUnusable
from quorumsgd.aggregators.kernels.plain import Indices
from quorumsgd.aggregators.reducer import Reducer
from quorumsgd.aggregators.rows import Rows
from quorumsgd.aggregators.stamp import check_stamp, stamp
from quorumsgd.ddp.exchange import Exchange
from quorumsgd.errors import InputError
from quorumsgd.messages import prefixed, section
from quorumsgd.ps.suspicion import REJECTED, evidence
from quorumsgd.ps.tallies import Tally

log = logging.getLogger("quorumsgd")

FORMAT = 1


class HookState:
    """What the hook keeps. All ranks hold the same `weights`, `suspicion` and `suspects`."""

    def __init__(self, model: nn.Module, exchange: Exchange, chain: Chain, f: int, seed: int) -> None:
        self._model = weakref.ref(model)
        self._exchange, self._chain, self._f = exchange, chain, f
        self._reducer = Reducer(chain, seed)
        self._tallies = [Tally() for _ in range(exchange.n)]
        self._steps = 0
        self._waiting: list[tuple[GradBucket, Future[Tensor]]] = []
        self._warned: set[str] = set()
        self.weights: Tensor | None = None  # each rank's share of the last result, if the rule gives one

    def __getstate__(self) -> dict[str, Any]:
        """DDP copies its hook's state with itself, as for an average of the weights, but does not hook the copy."""
        return {**vars(self), "_model": None, "_waiting": []}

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
            "steps": torch.tensor(self._steps),
            "judged": torch.tensor([tally.judged for tally in self._tallies]),
            "signs": torch.tensor([tally.signs for tally in self._tallies], dtype=torch.float64),
        }
        return state | prefixed("rule", self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        check_stamp(state, FORMAT, self._owner(), "ddp_hook", {"steps", "judged", "signs"})
        self._steps = int(state["steps"])
        self._tallies = [
            Tally(judged=judged, signs=signs)
            for judged, signs in zip(state["judged"].tolist(), state["signs"].tolist(), strict=True)
        ]
        self._reducer.load_state_dict(section("rule", state))

    def _owner(self) -> str:
        exchange = self._exchange
        whose = f"rank {exchange.rank} of " if self._chain.rule.state_has_columns else ""
        return f"rule {self._chain.name} on {whose}{exchange.n} ranks with {exchange.d:,} parameters"

    @torch.no_grad()
    def _take(self, bucket: GradBucket) -> Future[Tensor]:
        """Every bucket's result waits for the last, since a rule judges whole gradients."""
        if not self._exchange.holds(bucket.parameters()[0]):
            raise InputError("this state is another model's, or a copy. Call ddp_hook once for each model.")
        if bucket.index() == 0:
            self._exchange.begin()
            self._waiting = []
        future: Future[Tensor] = Future(devices=[bucket.buffer().device] if bucket.buffer().is_cuda else None)
        self._waiting.append((bucket, future))
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            self._exchange.add(parameter, gradient)
        if bucket.is_last():
            self._exchange.share(self._aggregate(self._exchange.matrix()))
            for each, result in self._waiting:
                for parameter, gradient in zip(each.parameters(), each.gradients(), strict=True):
                    self._exchange.result_for(parameter, gradient)
                result.set_result(each.buffer())
        return future

    def _aggregate(self, matrix: Tensor) -> Tensor:
        self._steps += 1
        live = self._live_ranks()
        result = self._result(matrix, live)
        if result is None:
            self.weights = None
            self._warn("too many", f"too many ranks have non-finite gradients for f={self._f}, so the result is NaN.")
            return torch.full_like(matrix[0], math.nan)  # as in plain DDP, so that a GradScaler skips the step
        self._reducer.commit(result)
        self.weights = None if result.weights is None else torch.from_numpy(result.weights)
        assert result.rows is not None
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

    def _live_ranks(self) -> Indices:
        """Under `join`, a rank that has run out of batches sends zeros, and a few such would outvote the rest."""
        exchange, join = self._exchange, getattr(self._model(), "_join_config", None)
        if join is not None and join.enable:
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
        context = replace(self._reducer.context(self._steps), slices=self._exchange)
        with suppress(TooManyUnusable):
            result = self._reducer.reduce(matrix, f, context, live)
            if result.rows is not None and len(live) - len(result.rows) <= f:
                return result
        return None

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned and self._exchange.rank == 0:
            log.warning(f"ddp_hook, step {self._steps}: {text}")
        self._warned.add(topic)


Hook = Callable[[HookState, GradBucket], Future[Tensor]]


def ddp_hook(model: nn.Module, rule: Any = "auto", f: int = 0, **options: Any) -> tuple[HookState, Hook]:
    """Return the arguments of `model.register_comm_hook`, for an all-reduce in which up to f gradients may be wrong.

    `rule`, `options` and `seed` are those of `aggregate`. Every rank must make the same call.
    """
    model = getattr(model, "_orig_mod", model)  # within torch.compile
    if not isinstance(model, DistributedDataParallel):
        raise InputError(f"model is a {type(model).__name__}. Pass the DistributedDataParallel that wraps it.")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise InputError("skip_all_reduce_unused_params keeps gradients from ddp_hook. Turn it off.")
    if getattr(model, "_delay_all_reduce_params", None):
        raise InputError("DDP averages delay_all_reduce_named_params itself, and not through ddp_hook. Leave it out.")
    if getattr(model, "_use_python_reducer", False):
        raise InputError(
            "DDP's python_reducer hands over one parameter at a time, and a rule needs whole gradients. "
            "Leave torch._dynamo.config.optimize_ddp at its default."
        )
    f, seed, n = whole_number("f", f), whole_number("seed", options.pop("seed", 0)), model.process_group.size()
    chain = chain_of(rule, f, options)
    if chain.unsliceable:
        raise InputError(f"ddp_hook cannot apply rule {chain.name}, since {chain.unsliceable}. Use auto or median.")
    least = max(chain.min_rows(f), 2 * f + 1)
    if n < least:
        raise InputError(
            f"rule {chain.name} with f={f} needs at least {least} ranks, but there are {n}. Start more, or lower f."
        )
    chain.check(n, f)
    if not f and model.process_group.rank() == 0:
        log.warning("ddp_hook has f=0, so it is built to withstand no wrong gradient. Pass f.")
    exchange = Exchange(_reduced_parameters(model), model.process_group)
    _check_same_call(exchange, [[plugin.as_data() for plugin in chain.plugins], f, seed])
    return HookState(model, exchange, chain, f, seed), HookState._take


def _reduced_parameters(model: DistributedDataParallel) -> list[Tensor]:
    named = [(name, each) for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore]
    for name, module in model.module.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise InputError(f"layer {name} has sparse gradients, and a rule needs dense ones. Set sparse=False.")
    if any(each.is_complex() for _, each in named):
        raise InputError("the model has complex parameters, and a rule needs real ones. Keep the two parts apart.")
    return [each for _, each in named if each.requires_grad]


def _check_same_call(exchange: Exchange, arguments: Any) -> None:
    """Ranks that apply different rules would wait for each other for good, or mix up their sums."""
    digests = np.zeros(exchange.n)
    digests[exchange.rank] = zlib.crc32(json.dumps(arguments, sort_keys=True).encode())
    digests = exchange.sum(digests)
    others = np.flatnonzero(digests != digests[0])
    if len(others):
        raise InputError(
            f"rank {others[0]} has called ddp_hook with other arguments than rank 0. Pass the same on all."
        )
