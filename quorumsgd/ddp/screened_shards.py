"""FSDP2's ordinary reduce-scatter, of those gradients that pass the screen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import ReduceScatter

from quorumsgd.ddp.ranks import is_in_backward_pass
from quorumsgd.ddp.screen import Screen, weigh
from quorumsgd.errors import InputError


class ShardedModel:
    """The parts of a model that `fully_shard` has wrapped, which must all lie on one mesh."""

    def __init__(self, model: nn.Module) -> None:
        units = {id(each._get_fsdp_state()): each for each in model.modules() if isinstance(each, FSDPModule)}
        self._groups: list[Any] = [group for unit in units.values() for group in _parameter_groups(unit)]
        if not self._groups:
            raise InputError("fully_shard has none of the model's parameters. Pass the whole model.")
        if any(isinstance(group._reduce_scatter_comm, ScreenedReduceScatter) for group in self._groups):
            raise InputError("this model is protected already. Call protect once.")
        layout = self._groups[0].mesh_info
        self._parameters = [each for group in self._groups for each in group.fsdp_params]
        is_one_mesh = all(group.mesh_info.mesh == layout.mesh for group in self._groups)
        if not is_one_mesh or any(each.is_dtensor for each in self._parameters):
            raise InputError(
                "the model has several meshes, as with tensor or expert parallelism, whose ranks would leave out "
                "different gradients. Shard all of it over one mesh, or do without protect."
            )
        shards = getattr(layout, "shard_process_group", None)
        if shards is None or shards.size() == 1:
            raise InputError(
                "FSDP averages a model with one shard without a reduce-scatter, so no gradient could be screened. "
                "Use DistributedDataParallel, or two or more shards."
            )
        self.replicas: dist.ProcessGroup | None = getattr(layout, "replicate_process_group", None)
        self.process_groups = [shards] if self.replicas is None else [shards, self.replicas]
        self.device: torch.device = self._groups[0].device
        self.d = sum(each.sharded_param.numel() for each in self._parameters if each.sharded_param.requires_grad)

    def parameters(self) -> list[Tensor]:
        """Loading a state may replace them."""
        return [each.sharded_param for each in self._parameters]

    def screen_with(self, screen: Screen, after_step: Callable[[], None]) -> None:
        passes = BackwardPasses(screen, after_step)
        for group in self._groups:
            group._reduce_scatter_comm = ScreenedReduceScatter(group._reduce_scatter_comm, screen, passes)


class BackwardPasses:
    """A step ends with the backward pass, since nothing else tells which layer is the last."""

    def __init__(self, screen: Screen, after_step: Callable[[], None]) -> None:
        self._screen, self._after_step = screen, after_step
        self._awaited: set[int] = set()

    def await_end(self) -> None:
        if not is_in_backward_pass():  # a pipeline's schedule reduces afterwards
            self._end()
        elif (number := torch._C._current_graph_task_id()) not in self._awaited:
            self._awaited.add(number)
            torch.autograd.Variable._execution_engine.queue_callback(self._end)

    @torch.no_grad()
    def _end(self) -> None:
        self._awaited.clear()
        if self._screen.has_parts:
            self._screen.end_step()
            self._after_step()


class ScreenedReduceScatter(ReduceScatter):
    """It only scales the input, so the operation keeps its meaning, and so does HSDP's all-reduce after it."""

    def __init__(self, inner: ReduceScatter, screen: Screen, passes: BackwardPasses) -> None:
        self._inner, self._screen, self._passes = inner, screen, passes

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._inner.allocate(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        ranks = self._screen.ranks
        is_kept = self._screen.judge(ranks.gather(self._screen.summary(input_tensor)))
        weigh(input_tensor, is_kept[ranks.own], ranks.n / is_kept.sum().double())
        work = self._inner(output_tensor, input_tensor, group, op, async_op)
        self._passes.await_end()
        return work


def _parameter_groups(unit: FSDPModule) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before torch 2.12
