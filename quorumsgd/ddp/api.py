"""`quorumsgd.protect` and `quorumsgd.ddp_hook`."""

import logging
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.aggregators.api import chain_of, whole_number
from quorumsgd.aggregators.chain import Chain
from quorumsgd.ddp.guard import DdpGuard, Guard
from quorumsgd.ddp.ranks import Ranks
from quorumsgd.ddp.ruled import RuledBuckets, reduced_parameters
from quorumsgd.ddp.screen import Screen
from quorumsgd.ddp.screened_buckets import ScreenedBuckets
from quorumsgd.errors import InputError

log = logging.getLogger("quorumsgd")

Hook = Callable[[DdpGuard, GradBucket], Future[Tensor]]


def protect(model: nn.Module, f: int = 1, rule: Any = "auto", **options: Any) -> Guard:
    """Make a model that trains under DDP, FSDP2 or HSDP tolerate faulty ranks. Every rank must make the same call.

    Your training loop stays as it is. [The guide](ddp.md) says which faults are found, and which are not.

    Args:
        model: A `DistributedDataParallel`, or a module to which `fully_shard` has been applied.
        f: How many ranks may have wrong gradients. The job needs at least 2f + 1 ranks.
        rule: `"auto"` is the screen, which leaves out gradients that look faulty and takes the plain mean of the
            others. Under DDP you may name a [rule](catalogue.md#rules) instead, as in `aggregate`.
        options: The rule's own options, and `seed` for a rule that draws at random.

    Returns:
        A `Guard`, which reports the faulty ranks and can repair their weights. The model stays protected even if you
        do not keep the guard.

    Raises:
        QuorumError: There are too few ranks, or the model, its settings or the rule cannot be used.

    Example:
        model = DistributedDataParallel(model)
        guard = quorumsgd.protect(model, f=1)
    """
    model = getattr(model, "_orig_mod", model)  # within torch.compile
    if not isinstance(model, DistributedDataParallel):
        return _protect_shards(model, f, rule, options)
    guard = _guard_of_ddp(model, f, rule, options, "protect")
    try:
        model.register_comm_hook(guard, DdpGuard._reduce)
    except RuntimeError as error:
        raise InputError(
            "the model has a communication hook already, and DDP takes only one. Call protect once, and leave out "
            "any other hook and DDP's own mixed_precision."
        ) from error
    return guard


def ddp_hook(model: nn.Module, rule: Any = "auto", f: int = 0, **options: Any) -> tuple[DdpGuard, Hook]:
    """Make the communication hook that `protect` would register, for a library that registers hooks itself.

    `rule` and `f` come in a different order than in `protect`, and `f` is 0 by default, so always pass it.

    Args:
        model: The `DistributedDataParallel` on which the hook will be registered.
        rule: `"auto"` for the screen, or a rule, as in `protect`.
        f: How many ranks may have wrong gradients. The job needs at least 2f + 1 ranks.
        options: The rule's own options, and `seed` for a rule that draws at random.

    Returns:
        The two arguments of `model.register_comm_hook`: a `Guard` as the hook's state, and the hook.

    Example:
        guard, hook = quorumsgd.ddp_hook(model, "median", f=1)
        model.register_comm_hook(guard, hook)
    """
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        raise InputError(f"model is a {type(model).__name__}. Pass the DistributedDataParallel that wraps it.")
    return _guard_of_ddp(model, f, rule, options, "ddp_hook"), DdpGuard._reduce


def _guard_of_ddp(model: DistributedDataParallel, f: int, rule: Any, options: dict[str, Any], caller: str) -> DdpGuard:
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise InputError(f"skip_all_reduce_unused_params keeps gradients from {caller}. Turn it off.")
    if getattr(model, "_delay_all_reduce_params", None):
        raise InputError(f"DDP averages delay_all_reduce_named_params itself, and not through {caller}. Leave it out.")
    if getattr(model, "_use_python_reducer", False):
        raise InputError(
            f"DDP's python_reducer hands over one parameter at a time, and {caller} needs its buckets. "
            "Leave torch._dynamo.config.optimize_ddp at its default."
        )
    f, seed = whole_number("f", f), whole_number("seed", options.pop("seed", 0))
    chain = None if rule == "auto" and not options else chain_of(rule, f, options)
    if chain and chain.unsliceable:
        raise InputError(f"{caller} cannot apply rule {chain.name}, since {chain.unsliceable}. Use auto or median.")
    parameters = reduced_parameters(model)
    ranks = Ranks([model.process_group], parameters[0].device, caller)
    _check_ranks(ranks, chain, f, seed)
    if chain:
        return DdpGuard(model, ranks, RuledBuckets(model, ranks, chain, f, seed), f)
    return DdpGuard(model, ranks, ScreenedBuckets(ranks, f, sum(each.numel() for each in parameters)), f)


def _protect_shards(model: nn.Module, f: int, rule: Any, options: dict[str, Any]) -> Guard:
    from torch.distributed.fsdp import FSDPModule

    from quorumsgd.ddp.screened_shards import ShardedModel

    if not isinstance(model, nn.Module) or not any(isinstance(each, FSDPModule) for each in model.modules()):
        launch = "" if dist.is_initialized() else " Start three or more processes, as with torchrun."
        raise InputError(
            f"model is a {type(model).__name__}. Pass the DistributedDataParallel that wraps it, or apply fully_shard "
            f"first; FullyShardedDataParallel and DeepSpeed are not covered.{launch}"
        )
    if rule != "auto" or options:
        raise InputError("a rule needs whole gradients, which FSDP never holds. Leave out the rule and its options.")
    f, sharded = whole_number("f", f), ShardedModel(model)
    ranks = Ranks(sharded.process_groups, sharded.device, "protect")
    _check_ranks(ranks, None, f, 0)
    replicas = None if sharded.replicas is None else Ranks([sharded.replicas], sharded.device, "protect")
    screen = Screen(ranks, f, sharded.d)
    guard = Guard(screen, ranks, replicas, sharded.parameters)
    sharded.screen_with(screen, guard._after_step)
    return guard


def _check_ranks(ranks: Ranks, chain: Chain | None, f: int, seed: int) -> None:
    least = max(chain.min_rows(f) if chain else 0, 2 * f + 1)
    if ranks.n < least:
        what = f"rule {chain.name}" if chain else ranks.caller
        raise InputError(
            f"{what} with f={f} needs at least {least} ranks, but there are {ranks.n}. Start more, or lower f."
        )
    if chain:
        chain.check(ranks.n, f)
    if not f and ranks.own == 0:
        log.warning(f"{ranks.caller} has f=0, so it is built to withstand no wrong gradient. Pass f.")
    ranks.check_same_call([chain and [plugin.as_data() for plugin in chain.plugins], f, seed])
