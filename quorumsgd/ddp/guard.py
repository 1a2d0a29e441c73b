"""What `protect` and `ddp_hook` return: a defence of the gradients, and a watch on the replicas' weights."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from quorumsgd.aggregators.api import chain_of
from quorumsgd.aggregators.stamp import stamped_owner
from quorumsgd.ddp.ranks import Ranks
from quorumsgd.ddp.replicas import known_optimizers, repair
from quorumsgd.ddp.ruled import RuledBuckets, reduced_parameters
from quorumsgd.ddp.screen import Screen
from quorumsgd.ddp.screened_buckets import ScreenedBuckets
from quorumsgd.errors import InputError
from quorumsgd.record.migrations import earlier_auto_of_the_hook

STEPS_BETWEEN_CHECKS = 10


class Guard:
    """What `protect` returns. It reports which ranks look faulty, and gives the same answers on every rank."""

    def __init__(
        self,
        defence: Screen | RuledBuckets,
        ranks: Ranks,
        replicas: Ranks | None,
        weights: Callable[[], Sequence[Tensor]],
    ) -> None:
        self._defence, self._ranks, self._replicas, self._parameters = defence, ranks, replicas, weights
        self._repairs = np.zeros(ranks.n, np.int64)
        self._had_repair = False
        self._were_kept = defence.were_kept
        known_optimizers()

    def __getstate__(self) -> dict[str, Any]:
        """DDP copies its hook's state with itself, as for an average of the weights, but does not hook the copy."""
        return {**vars(self), "_model": None, "_parameters": list, "_replicas": None}

    @property
    def suspects(self) -> list[int]:
        """A list of the ranks whose gradients keep differing from the others', or whose weights had to be repaired.

        The ranks are numbered as in the whole job, not within a process group.
        """
        repaired = {self._ranks.global_ranks[place] for place in np.flatnonzero(self._repairs)}
        return sorted(repaired.union(self._defence.suspects))

    @property
    def suspicion(self) -> list[float]:
        """A list with a number from 0 to 1 for each rank, which says how far its gradients differ from the others'."""
        return self._defence.suspicion

    @property
    def weights(self) -> Tensor | None:
        """A tensor with each rank's weight in the last combined gradient, where 0 means that the rank was left out.

        It is `None` after an overflow, and under a rule that gives no weights.
        """
        return self._defence.weights

    def repair(self) -> list[int]:
        """Compare the ranks' copies of the model now, and repair any copy that differs from the majority's.

        Call it on every rank before you save the model, so that you do not save damaged weights.

        Returns:
            A list of the ranks that were repaired.
        """
        if self._replicas is None:
            return []
        repaired = repair(self._parameters(), self._replicas, self._defence.steps)
        are_repaired = np.isin(self._ranks.global_ranks, repaired)
        if self._replicas is not self._ranks:  # HSDP has several groups of replicas, and each knows only its own
            is_repaired = torch.tensor([int(are_repaired[self._ranks.own])], device=self._ranks.device)
            are_repaired = self._ranks.gather(is_repaired)[:, 0].bool().cpu().numpy()
        self._repairs, self._had_repair = self._repairs + are_repaired, bool(are_repaired.any())
        return [self._ranks.global_ranks[place] for place in np.flatnonzero(are_repaired)]

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the guard remembers, for a checkpoint. This does not communicate with other ranks.

        Returns:
            A dict that holds only tensors, so you can store it with safetensors or `torch.save`.
        """
        return self._defence.state_dict() | {"repairs": torch.tensor(self._repairs)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what the guard remembered.

        Args:
            state: What `state_dict` has returned in a job with the same rule, number of ranks and model.
        """
        self._defence.load_state_dict(state)
        self._repairs = state["repairs"].cpu().numpy() if "repairs" in state else np.zeros_like(self._repairs)

    def _after_step(self) -> None:
        """Damaged weights may be why a rank has just been left out, or may soon be damaged again."""
        defence = self._defence
        is_newly_out, self._were_kept = (self._were_kept & ~defence.were_kept).any(), defence.were_kept
        is_due = is_newly_out or self._had_repair or defence.steps % STEPS_BETWEEN_CHECKS == 0
        if is_due and defence.have_batches.all():  # under `join`, a rank without batches stops updating its weights
            self.repair()


class DdpGuard(Guard):
    _defence: ScreenedBuckets | RuledBuckets

    def __init__(
        self, model: DistributedDataParallel, ranks: Ranks, defence: ScreenedBuckets | RuledBuckets, f: int
    ) -> None:
        parameters = reduced_parameters(model)
        named = model.module.named_parameters()
        weights = [each for name, each in named if name not in model.parameters_to_ignore]
        super().__init__(defence, ranks, ranks, lambda: weights)
        self._model: weakref.ref[DistributedDataParallel] | None = weakref.ref(model)
        self._own, self._f = set(map(id, parameters)), f

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        model = self._model() if self._model else None
        earlier = earlier_auto_of_the_hook(stamped_owner(state))
        if model and earlier and isinstance(self._defence, Screen):
            defence = RuledBuckets(model, self._ranks, chain_of(earlier, self._f, {}), self._f, seed=0)
            defence.load_state_dict(state)
            self._defence = defence
            self._ranks.warn_once("earlier auto", defence.steps, f"the state is of rule {earlier}, which goes on.")
        super().load_state_dict(state)

    @torch.no_grad()
    def _reduce(self, bucket: GradBucket) -> Future[Tensor]:
        model = self._model() if self._model else None
        if model is None or id(bucket.parameters()[0]) not in self._own:
            raise InputError("this state is another model's, or a copy. Call ddp_hook once for each model.")
        future = self._defence.reduce(bucket, model)
        if bucket.is_last():
            self._after_step()
            self._mend_buffers(model)
        return future

    def _mend_buffers(self, model: DistributedDataParallel) -> None:
        """DDP sends the first rank's buffers to all, and with them any NaN in BatchNorm's statistics."""
        were_kept = self._defence.were_kept
        if model.will_sync_module_buffers() and not were_kept[0] and self._defence.have_batches.all():
            self._ranks.copy_from(int(were_kept.argmax()), model.modules_buffers)
