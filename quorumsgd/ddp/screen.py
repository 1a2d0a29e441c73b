"""Decides whose gradients enter the plain mean, from each rank's norm and a small sample of its numbers.

A gradient comes in parts: DDP's buckets, or FSDP's units. A part is judged on its own device, without waiting for the
host. The evidence of a whole step is weighed on the host, once the step is over.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.aggregators.stamp import check_stamp, stamp
from quorumsgd.ddp.agreement import Dissent, Flags, dissent
from quorumsgd.ddp.loss_scaling import EXCUSED_OVERFLOWS, overflows_after_a_step, scalers_growth_interval
from quorumsgd.ddp.ranks import Ranks

FORMAT = 1
ARRAYS = ("strikes", "gross_steps", "is_apart", "is_watched", "last_signs", "overflows")  # of the state
HUGE = 50  # times the others' norm; a sound rank's odd batch can reach tens of times
HARMFUL = 2  # times the record; a hard batch may be huge beside easy ones, but seldom beside the recent past
RECORD_DECAY = 0.998  # in each step
LONG = 10  # times the others' norm, which counts against a rank if it is harmful too
VERY_LONG = 30  # which always does; a rank with harder data is fitted before it keeps that up
STRIKES = 15  # more than its good steps, after which a rank is left out
GROSS_STRIKES = 3  # for a gradient that is huge or not finite
GROSS_STEPS = 3  # that name a rank, however far apart
SAMPLED, LEAST_SAMPLED, SAMPLED_OF_ALL = 4096, 64, 1 << 17  # numbers of a gradient, of a part, and of all ranks


class Part(NamedTuple):
    rows: Tensor  # for each rank: whether it has a batch, its norm, and its sample's signs
    is_gross: Tensor
    is_out: Tensor


class Screen:
    """All ranks take the same decisions, since they hold the same gathered numbers."""

    def __init__(self, ranks: Ranks, f: int, d: int) -> None:
        self.ranks, self._f, self._d = ranks, f, d
        self.steps = 0
        self.weights: Tensor | None = None
        self.have_batches = self.were_kept = np.ones(ranks.n, bool)  # in the last step
        self._record = 0.0  # the longest whole gradient that was kept, fading with time
        self._strikes, self._gross_steps = np.zeros(ranks.n, np.int64), np.zeros(ranks.n, np.int64)
        self._is_apart, self._is_watched = np.zeros(ranks.n, bool), np.zeros(ranks.n, bool)
        self._last_signs = np.zeros((ranks.n, 0), np.float32)
        self._overflows = np.zeros(ranks.n)
        self._growth_interval: int | None = None  # of a GradScaler, once the first backward pass has shown it
        self.begin()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parts": []}

    @property
    def suspicion(self) -> list[float]:
        return list(map(float, np.maximum(self._strikes / STRIKES, self._is_often_gross())))

    @property
    def suspects(self) -> list[int]:
        return [self.ranks.global_ranks[rank] for rank in np.flatnonzero(self._is_apart | self._is_often_gross())]

    @property
    def has_parts(self) -> bool:
        return bool(self._parts)

    def begin(self) -> None:
        """Drop what a backward pass that failed has left."""
        self._parts: list[Part] = []
        known = np.stack([self._is_apart, self._is_watched, self._overflows < EXCUSED_OVERFLOWS - 1])
        self._known = torch.from_numpy(known).to(self.ranks.device)
        self._others_so_far = torch.zeros((), device=self.ranks.device)

    def may_pass(self, rows: Tensor) -> Tensor:
        """Return which ranks' parts are harmless whatever the others hold, given their summaries."""
        return (rows[:, 1] <= HARMFUL * self._record) & ~self._known[:2].any(dim=0)

    def judge(self, rows: Tensor, is_sent: Tensor | None = None) -> Tensor:
        """Return which ranks' parts enter the mean, given their summaries. Those that are sent already do."""
        is_live, norms = rows[:, 0] > 0, rows[:, 1]
        is_apart, is_watched, may_overflow = self._known
        others = norms.kthvalue(len(norms) - self._f).values
        self._others_so_far = self._others_so_far.hypot(others)
        usual = self._others_so_far.clamp(min=self._record)
        limit = torch.where(others > 0, torch.maximum(HUGE * others, HARMFUL * usual), HUGE * usual)
        limit = torch.where(is_watched & (others > 0), LONG * others, limit)
        is_gross = ((norms > limit) & (usual > 0)) | (norms.isinf() & others.isfinite())
        if self._growth_interval:
            is_gross &= ~(norms.isinf() & may_overflow)
        if self._parts:  # the rest of a faulty gradient goes too
            either = is_gross | self._parts[-1].is_gross
            is_gross = torch.where(either.sum() <= self._f, either, is_gross)
        is_out = (is_gross | is_apart) & (is_live if is_sent is None else is_live & ~is_sent)
        is_out &= is_out.sum() < is_live.sum()
        self._parts.append(Part(rows, is_gross, is_out))
        return torch.logical_and(is_live, ~is_out)

    def end_step(self) -> None:
        """Weigh the step's evidence."""
        self.steps += 1
        parts = [Part(*(each.cpu() for each in part)) for part in self._parts]
        is_live = parts[0].rows[:, 0].bool().numpy()
        norms = torch.stack([part.rows[:, 1] for part in parts]).double().norm(dim=0).numpy()
        is_gross = torch.stack([part.is_gross for part in parts]).any(dim=0).numpy()
        is_kept = is_live & ~torch.stack([part.is_out for part in parts]).any(dim=0).numpy()
        self.weights = torch.from_numpy(is_kept / max(1, is_kept.sum()))
        others = np.sort(norms)[-1 - self._f]
        is_long = (norms > max(LONG * others, HARMFUL * self._record)) & (others > 0) & np.isfinite(norms)
        if self._growth_interval:
            is_alone = np.isinf(norms) * math.isfinite(others)
            self._overflows = overflows_after_a_step(self._overflows, is_alone.astype(float), self._growth_interval)
        if np.isinf(norms[is_kept]).any() or math.isinf(others):
            self.weights = None
            if not self._growth_interval:
                self._warn("too many", f"more than f={self._f} ranks have non-finite gradients, and so has the result.")
        elif is_live.all():  # under `join`, the last few batches tell too little
            signs = torch.cat([part.rows[:, 2:] for part in parts], dim=1).numpy()
            is_very_long = (norms > VERY_LONG * others) & (others > 0)
            self._strike(is_gross, is_long | is_very_long, dissent(signs, self._last_signs, self._f))
            self._last_signs = signs
            self._record = max(RECORD_DECAY * self._record, float(norms[is_kept & ~is_long].max(initial=0)))
        self._is_watched, self._gross_steps = is_gross | is_long, self._gross_steps + is_gross
        self._report(is_gross, norms, others)
        self.have_batches, self.were_kept = is_live, is_kept
        self.begin()

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {name: torch.tensor(getattr(self, f"_{name}")) for name in ARRAYS}
        numbers = {"steps": torch.tensor(self.steps), "record": torch.tensor(self._record, dtype=torch.float64)}
        return stamp(FORMAT, self._owner()) | numbers | arrays

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        check_stamp(state, FORMAT, self._owner(), self.ranks.caller, {"steps"})
        self.steps, self._record = int(state["steps"]), float(state["record"])
        for name in ARRAYS:
            setattr(self, f"_{name}", state[name].cpu().numpy().copy())
        self.begin()

    def _owner(self) -> str:
        return f"the screened mean on {self.ranks.n} ranks with {self._d:,} parameters"

    def summary(self, part: Tensor, has_batch: bool = True) -> Tensor:
        """Return what a rank tells the others of one part of its gradient. Every rank must call it."""
        if self._growth_interval is None:
            self._growth_interval = scalers_growth_interval(self.ranks)
        numbers = part._values().flatten() if part.is_sparse else part
        if numbers.dtype in (torch.float32, torch.float64) and numbers.is_cpu:
            norm = numbers.dot(numbers).sqrt().float()  # several times as fast there
        else:
            norm = torch.linalg.vector_norm(numbers, dtype=torch.promote_types(numbers.dtype, torch.float32)).float()
        facts = torch.stack([norm.new_full((), has_batch), norm.nan_to_num(math.inf, math.inf)])
        return facts if part.is_sparse else torch.cat([facts, self._sample(part).sign().float().nan_to_num()])

    def _sample(self, part: Tensor) -> Tensor:
        in_all = min(SAMPLED, SAMPLED_OF_ALL // self.ranks.n)
        count = max(LEAST_SAMPLED, in_all * len(part) // self._d)
        stride = max(1, len(part) // count - 1) | 1  # an even one would keep to a few columns of each matrix
        return part[::stride]

    def _strike(self, is_gross: Flags, is_long: Flags, found: Dissent | None) -> None:
        """A rank that is left out comes back only by agreeing with the others, and not since they tell nothing."""
        change = np.where(self._is_apart, 0, -1)
        if found is not None:
            change = np.where(np.where(self._is_apart, found.is_least, found.is_against), 1, -1)
            change += found.is_mirrored * (self.ranks.n > 4 * self._f)  # among fewer, that is too often chance
        change = np.select([is_gross, is_long], [GROSS_STRIKES, 1], change)
        self._strikes = np.clip(self._strikes + change, 0, STRIKES)
        self._is_apart &= self._strikes > 0
        due = np.flatnonzero((self._strikes == STRIKES) & ~self._is_apart)
        self._is_apart[due[: self._f - self._is_apart.sum()]] = True

    def _is_often_gross(self) -> Flags:
        """Under a GradScaler every rank overflows now and then."""
        others = np.sort(self._gross_steps)[-1 - self._f]
        return np.asarray(self._gross_steps >= GROSS_STEPS * (1 + others))

    def _report(self, is_gross: Flags, norms: Floats, others: float) -> None:
        others = max(others, 1e-30)
        for place in np.flatnonzero(is_gross | self._is_apart):
            rank, norm = self.ranks.global_ranks[place], norms[place]
            if is_gross[place]:
                flaw = "is not finite" if math.isinf(norm) else f"is {norm / others:.3g} times as long as the others'"
                self._warn(f"{rank} left out", f"the gradient of rank {rank} {flaw}, and is left out.")
            if self._is_apart[place]:
                fate = "its gradients keep differing from the others', and are left out until they agree again"
                advice = "Check its device and its data, and shuffle the data across the ranks"
                self._warn(f"{rank} apart", f"rank {rank} is suspect: {fate}. {advice}.")
            elif rank in self.suspects:
                self._warn(f"{rank} gross", f"rank {rank} is suspect: its gradients are often huge or not finite.")

    def _warn(self, topic: str, text: str) -> None:
        self.ranks.warn_once(topic, self.steps, text)


def weigh(part: Tensor, is_kept: Tensor, factor: Tensor | float) -> None:
    """Scale a part in place, or clear it, which no factor does to a NaN."""
    numbers = part._values() if part.is_sparse else part
    if not part.is_cpu:
        numbers.mul_(factor).masked_fill_(~is_kept, 0)
    elif not is_kept:
        numbers.zero_()
    elif factor != 1:
        numbers.mul_(float(factor))
