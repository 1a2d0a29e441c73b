"""What audits have shown of each worker, and so how far the run must go back if that worker is caught."""

import math
from dataclasses import dataclass, field
from typing import Any

LEAST_STEPS_UNDONE = 40  # so that the recent lies of a worker that does not always lie are undone too
CHANCE_OF_FAILURE = 1e-3  # that colluding peers have passed a steady liar so often that some of its lies stay


@dataclass
class _Account:
    first_unchecked: int | None = None  # the first step that has used a result of this worker on trust
    passes: list[tuple[int, float]] = field(default_factory=list)  # the step before each, and its chance to be false

    @property
    def honest_at(self) -> int:
        """A step after which the worker was honest, but for CHANCE_OF_FAILURE. A steady liar has begun later."""
        return self.passes[0][0] if _are_convincing(self.passes) else 0


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}

    def is_new(self, worker: int) -> bool:
        return worker not in self._accounts

    def note_unchecked(self, worker: int, step: int) -> None:
        account = self._account(worker)
        account.first_unchecked = min(account.first_unchecked or step, step)

    def note_pass(self, worker: int, step: int, chance_of_collusion: float) -> None:
        passes = self._account(worker).passes
        passes.append((step, chance_of_collusion))
        passes.sort()
        while _are_convincing(passes[1:]):
            del passes[0]

    def last_sound_step(self, worker: int, caught_at: int, spare_steps: float = 0) -> int | None:
        """Return the step to go back to, or None if the model has nothing that was taken from this worker on trust.

        It may have lied now and then all along, so all its work is undone if that takes no more than `spare_steps`.
        """
        account = self._account(worker)
        if account.first_unchecked is None:
            return None
        if caught_at - account.first_unchecked <= spare_steps:
            return account.first_unchecked - 1
        return max(account.first_unchecked - 1, min(account.honest_at, caught_at - 1 - LEAST_STEPS_UNDONE))

    def export(self) -> list[Any]:
        return [[worker, each.first_unchecked, list(each.passes)] for worker, each in self._accounts.items()]

    def load(self, exported: list[Any]) -> None:
        self._accounts = {worker: _Account(first, list(map(tuple, passes))) for worker, first, passes in exported}

    def _account(self, worker: int) -> _Account:
        return self._accounts.setdefault(worker, _Account())


def _are_convincing(passes: list[tuple[int, float]]) -> bool:
    return math.prod(chance for _, chance in passes) <= CHANCE_OF_FAILURE
