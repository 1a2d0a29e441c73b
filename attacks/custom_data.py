"""The user's own data attack: a plain function that returns a poisoned batch."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quorumsgd.attacks.base import Attack, Evaluate, Setting
from quorumsgd.data.samples import Batch, Indices, in_order
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError, cause
from quorumsgd.registry import Entry
from quorumsgd.streams import derive_seed, user_stream

DATA = frozenset({"inputs", "targets"})
ALSO_KNOWN = frozenset({"generator", "rank", "step"})  # a batch may be made ahead of its step, in another process


@dataclass(frozen=True)
class FunctionDataAttack(Attack):
    entry: Entry
    arguments: Mapping[str, Any]

    kind = "data"
    has_goal = True

    def check(self, setting: Setting) -> str | None:
        name, wanted = self.entry.name, self.entry.wanted(self.arguments)
        if lacking := DATA - wanted:
            raise InputError(
                f"attack {name} has no parameter {min(lacking)}. A data attack takes and returns inputs and targets."
            )
        if unknown := sorted(wanted - DATA - ALSO_KNOWN):
            raise InputError(
                f"attack {name} names inputs and targets, and also {unknown[0]}. A data attack may also name "
                f"{', '.join(sorted(ALSO_KNOWN))}. Give the others a default, or remove them."
            )
        return None

    def poison(self, shard: Shard, setting: Setting) -> Shard:
        return replace(shard.without_prior(), alter=partial(self._altered, setting, shard.rank))

    def measure(self, evaluate: Evaluate, setting: Setting) -> dict[str, float]:
        """Of the test samples that it gives another class, the share that the model then puts in that class."""
        if setting.data.classes is None or not setting.data.has_test:
            return {}
        scores = evaluate(self._relabelled(setting))
        return {"attack_success_rate": scores["accuracy"]} if "accuracy" in scores else {}

    def _altered(self, setting: Setting, rank: int, batch: Batch, indices: Indices, number: int) -> Batch:
        seed = derive_seed(setting.seed, "poison", rank, number)
        return self._applied(batch, seed, rank, number // setting.batches_per_step + 1)

    def _relabelled(self, setting: Setting) -> Iterator[Batch]:
        for number, batch in enumerate(in_order(setting.data.test)):
            if isinstance(batch.inputs, Tensor) and isinstance(batch.targets, Tensor) and batch.targets.ndim == 1:
                seed = derive_seed(setting.seed, "poisoned test", 0, number)
                inputs, targets = self._applied(batch, seed, setting.first, setting.steps)
                changed = targets != batch.targets
                if changed.any():
                    yield Batch(inputs[changed], targets[changed])

    def _applied(self, batch: Batch, seed: int, rank: int, step: int) -> Batch:
        title, (inputs, targets) = f"attack {self.entry.name}", map(_copy, batch)
        given = {"inputs": inputs, "targets": targets, "rank": rank, "step": step}
        try:
            with user_stream(seed):
                returned = self.entry.call(self.arguments, **given, generator=torch.Generator().manual_seed(seed))
        except Exception as error:
            raise InputError(f"{title} failed with {cause(error)}") from error
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(f"{title} returned a {type(returned).__name__}. Make it return (inputs, targets).")
        for name, old, new in zip(Batch._fields, batch, returned, strict=True):
            if isinstance(old, Tensor) and _form(new) != _form(old):
                raise InputError(f"{title} got {name} of {_form(old)}, and returned {_form(new)}. Keep their form.")
        return Batch(*returned)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else deepcopy(value)


def _form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{'floats' if value.is_floating_point() else value.dtype} in the shape {tuple(value.shape)}"
