"""What rounding can do to a result. The server finds that out by computing it again at a slightly moved model."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.rounding import JITTER, JITTER_MARGIN, jitter_of, jittered
from quorumsgd.errors import Halted
from quorumsgd.messages import is_model
from quorumsgd.ps.verify.compare import Lengths, differences, lengths_of, parts_of, scales_of
from quorumsgd.task import Result, Task

JITTER_DRAWS = 8
# In 16 bits the activations are rounded by about as much as the jitter moves them, so it may miss a ReLU that rounding
# has tipped. Wider jitters are then tried. Each tips many, and needs less of a margin.
WIDE_FACTOR, WIDE_MARGIN = 8, 1.25
UNREPEATABLE = 0.1  # of a result's length: more than a GPU's order of summing changes, even where it tips a ReLU


@dataclass(frozen=True)
class Allowance:
    """For one task.

    No fixed tolerance would do: the last bit can tip a ReLU or a maximum, which changes a small model's gradient by
    several percent. So a result beyond the tolerance is false only if jittering the model moves the honest one by much
    less.
    """

    task: Task
    honest: Result
    numbers: Sequence[str]
    compute: Callable[[Task], Result]
    learner: Learner
    tolerance: float

    @cached_property
    def scales(self) -> Lengths:
        return scales_of(self.honest, self.numbers)

    @cached_property
    def negligible(self) -> float:
        """A gradient that has all but vanished is nothing but rounding, and so small a gap cannot move the model."""
        models = [tensor for name, tensor in self.task.tensors.items() if is_model(name)]
        longest = max(float(torch.linalg.vector_norm(model, dtype=self.learner.dtype)) for model in models)
        return torch.finfo(torch.float32).eps * longest

    def exceeded_by(self, gaps: Lengths, secret: random.Random) -> str | None:
        """Name a part whose gap is too long for rounding."""
        excess = {name: gap - self.tolerance * self.scales[name] for name, gap in gaps.items()}
        for explained in self._explained(secret):
            excess = {name: beyond for name, beyond in excess.items() if beyond > explained[name]}
            if not excess:
                return None
        return next(iter(excess))

    def jittered(self, seed: int, factor: float = 1) -> Result:
        """Compute the result at a model that the jitter of this seed has moved."""
        models = {
            name: jittered(tensor, self.learner, seed, factor)
            for name, tensor in self.task.tensors.items()
            if is_model(name)
        }
        task = self.task._replace(tensors={**self.task.tensors, **models})
        result = self.compute(task)
        if self._is_large(self._difference(result, self.honest), self.honest):
            self._repeated(task, result)
        return result

    def repeated(self) -> Result:
        """Compute the honest result again."""
        return self._repeated(self.task, self.honest)

    def _explained(self, secret: random.Random) -> Iterator[Lengths]:
        """The cheapest come first, and most gaps need no other."""
        yield dict.fromkeys(self.scales, 0.0)
        yield dict.fromkeys(self.scales, self.negligible)
        yield self._change(self.repeated(), JITTER_MARGIN)
        yield from self._changes_by_jitter(1, JITTER_MARGIN, secret)
        if jitter_of(self.learner) > JITTER["float32"]:
            yield from self._changes_by_jitter(WIDE_FACTOR, WIDE_MARGIN, secret)

    def _changes_by_jitter(self, factor: float, margin: float, secret: random.Random) -> Iterator[Lengths]:
        for _ in range(JITTER_DRAWS):
            seed = secret.getrandbits(63)  # or a worker could work out its allowance
            for signed in (factor, -factor):  # one of the two is on the far side of a kink that lies close by
                yield self._change(self.jittered(seed, signed), margin)

    def _change(self, result: Result, margin: float) -> Lengths:
        return {name: margin * length for name, length in lengths_of(self._difference(result, self.honest)).items()}

    def _repeated(self, task: Task, earlier: Result) -> Result:
        """Chance in a computation would pass for rounding, or for a lie."""
        again = self.compute(task)
        if self._is_large(self._difference(again, earlier), earlier):
            raise Halted(
                f"at step {task.step}, the server computed the result for share {task.shard} twice and got two "
                "results, so it cannot audit this job.\nMake the data, the model and the loss draw only from the "
                "seeded generators and keep state only in buffers, then add --resume. "
                "Or start a new run with audit: false."
            )
        return again

    def _difference(self, one: Result, other: Result) -> dict[str, Tensor]:
        return differences(parts_of(one, self.numbers), parts_of(other, self.numbers))

    def _is_large(self, change: dict[str, Tensor], result: Result) -> bool:
        share, lengths = max(self.tolerance, UNREPEATABLE), lengths_of(change)
        scales = scales_of(result, self.numbers)
        return any(lengths[name] > max(share * scale, self.negligible) for name, scale in scales.items())
