"""Compares the replicas' weights by checksums, and repairs those that differ from the majority."""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from quorumsgd.ddp.ranks import Ranks

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bytes of a number


@cache
def known_optimizers() -> weakref.WeakKeyDictionary[Optimizer, None]:
    """Those that have made a step since the first call. Their state can damage a repaired weight again."""
    optimizers = weakref.WeakKeyDictionary[Optimizer, None]()
    register_optimizer_step_pre_hook(lambda optimizer, *_: optimizers.setdefault(optimizer))
    return optimizers


@torch.no_grad()
def repair(parameters: Sequence[Tensor], ranks: Ranks, step: int) -> list[int]:
    """Return the ranks that were repaired, in the whole job. Every rank of the replicas must call it."""
    sums = ranks.gather(torch.stack([_checksum(_local(each)).to(ranks.device) for each in parameters])).cpu()
    versions = [tuple(row) for row in sums.tolist()]
    ((commonest, count),) = Counter(versions).most_common(1)
    if count == ranks.n:
        return []
    if 2 * count <= ranks.n:
        text = f"the weights of ranks {ranks.global_ranks} differ, and no majority has the same, so none is repaired."
        ranks.warn_once("no majority", step, text)
        return []
    source = versions.index(commonest)
    for index in (sums != sums[source]).any(dim=0).nonzero().flatten().tolist():
        state = _optimizer_state(parameters[index])
        layouts = ranks.gather(torch.tensor([len(state), sum(each.numel() for each in state)], device=ranks.device))
        is_replicated = bool((layouts == layouts[0]).all())  # ZeRO keeps a parameter's state on one rank
        ranks.copy_from(source, [_local(parameters[index]), *(state if is_replicated else ())])
    repaired = [rank for rank, version in zip(ranks.global_ranks, versions, strict=True) if version != commonest]
    for rank in repaired:
        ranks.warn_once(
            f"{rank} repaired", step, f"the weights of rank {rank} differed from the others', and are repaired."
        )
    return repaired


def _checksum(weight: Tensor) -> Tensor:
    """A sum of the bits, which any one change alters, and in which NaN equals itself."""
    numbers = torch.view_as_real(weight) if weight.is_complex() else weight
    bits = numbers.view(INTEGERS[numbers.itemsize])
    return bits.sum(dtype=bits.dtype).long()  # it wraps around; a wider sum takes 40 times as long


def _optimizer_state(parameter: Tensor) -> list[Tensor]:
    states = [optimizer.state.get(parameter, {}) for optimizer in list(known_optimizers())]
    return [_local(value) for state in states for value in state.values() if isinstance(value, Tensor)]


def _local(tensor: Any) -> Tensor:
    """This rank's shard."""
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach()
