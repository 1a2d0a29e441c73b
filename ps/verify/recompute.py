"""Repeats a worker's computation on the server, and tells a false reply from one that was only rounded otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quorumsgd.compute.learner import Learner
from quorumsgd.compute.rounding import Rounding
from quorumsgd.errors import Halted
from quorumsgd.hardware.devices import move
from quorumsgd.hardware.gpus import use_device
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import ROW, Tensors, is_model
from quorumsgd.ps.verify.claim import Claim, Mismatch
from quorumsgd.task import Executor, Result, Task

# How far each parameter is moved, as a share of itself, to see what rounding can do. Each is several times the
# rounding error of a layer in that precision.
JITTER = {"float32": 2.0**-15, "float16": 2.0**-11, "bfloat16": 2.0**-8}
JITTER_DRAWS = 8
JITTER_MARGIN = 2.0
UNREPEATABLE = 0.1  # of a reply's length: more than a GPU's order of summing changes, even where it tips a ReLU


@dataclass(frozen=True)
class Recomputer:
    executor: Executor  # of every shard
    learner: Learner  # on which that computes
    link: PlainLink
    tolerance: float
    rounding: Rounding = Rounding()  # the executor's

    def result(self, task: Task) -> Result:
        """Return the honest result, as it would arrive without a codec."""
        use_device(self.learner.device)  # it runs on a thread of its own
        tensors, values = self.executor.run(task, {})[0]
        row = self.link.encode_row(tensors[ROW], self.learner.device).to(self.learner.dtype)
        return Result({**tensors, ROW: row}, values)

    def is_suspect(self, worker: int) -> bool:
        """Whether the server should audit each of this worker's results itself."""
        return False

    def agrees(self, claim: Claim, other: Result) -> bool:
        """Whether a peer's result bears the claim out. It computes nothing, and a no only starts a dispute."""
        lengths = _lengths(other.tensors)
        return all(gap <= self.tolerance * lengths[name] for name, gap in _gaps(claim, other.tensors).items())

    def mismatch(self, claim: Claim, own: Result) -> Mismatch | None:
        """Say how a reply differs from the honest one, unless rounding explains it.

        No fixed tolerance would do: the last bit can tip a ReLU or a maximum, which changes a small model's gradient
        by several percent. So a reply beyond the tolerance is false only if jittering the model moves the honest reply
        by much less.
        """
        task, honest = claim.task, own.tensors
        gaps, lengths = _gaps(claim, honest), _lengths(honest)
        excess = {name: gap - self.tolerance * lengths[name] for name, gap in gaps.items()}
        excess = {name: beyond for name, beyond in excess.items() if beyond > 0}
        if not excess:
            return None
        for explained in self._explained_by_rounding(task, honest):
            excess = {name: beyond for name, beyond in excess.items() if beyond > explained[name]}
            if not excess:
                return None
        name = next(iter(excess))
        apart = f"{gaps[name]:.3g} apart, at a length of {lengths[name]:.3g}"
        return Mismatch(f"its {name} and the server's own lie {apart}")

    def _explained_by_rounding(self, task: Task, honest: Tensors) -> Iterator[dict[str, float]]:
        learner = self.learner
        is_narrow = any(parameter.dtype == torch.bfloat16 for parameter in learner.model.parameters())
        jitter = JITTER["bfloat16" if is_narrow else learner.precision]
        models = {
            name: move(tensor, learner.device).to(learner.dtype)
            for name, tensor in task.tensors.items()
            if is_model(name)
        }
        # A gradient that has all but vanished is nothing but rounding, and so small a difference cannot move the model.
        yield dict.fromkeys(honest, torch.finfo(torch.float32).eps * max(_lengths(models).values()))
        yield {name: JITTER_MARGIN * change for name, change in self._repeat(task, honest).items()}
        generator = torch.Generator(learner.device).manual_seed(task.step)
        for _ in range(JITTER_DRAWS):
            noise = torch.randn(learner.size, generator=generator, device=learner.device, dtype=learner.dtype)
            for signed in (jitter, -jitter):  # one of the two is on the far side of a kink that lies close by
                moved = {name: model.addcmul(model, noise, value=signed) for name, model in models.items()}
                jittered = task._replace(tensors={**task.tensors, **moved})
                reply = self.result(jittered).tensors
                changes = _distances(reply, honest)
                if self._is_large(changes, honest):
                    self._repeat(jittered, reply)
                yield {name: JITTER_MARGIN * change for name, change in changes.items()}

    def _repeat(self, task: Task, earlier: Tensors) -> dict[str, float]:
        """Return how far a second computation lies from the first. Chance in it would pass for rounding, or a lie."""
        changes = _distances(self.result(task).tensors, earlier)
        if self._is_large(changes, earlier):
            raise Halted(
                f"at step {task.step}, the server computed the reply of worker {task.shard} twice and got two results, "
                "so it cannot audit this job.\nMake the data, the model and the loss draw only from the seeded "
                "generators and keep state only in buffers, then add --resume. Or start a run without audit."
            )
        return changes

    def _is_large(self, changes: dict[str, float], reply: Tensors) -> bool:
        share = max(self.tolerance, UNREPEATABLE)
        return any(changes[name] > share * length for name, length in _lengths(reply).items())


def _gaps(claim: Claim, honest: Tensors) -> dict[str, float]:
    claimed = claim.result.tensors
    return _lengths({name: claim.gap(each) if name == ROW else claimed[name] - each for name, each in honest.items()})


def _distances(one: Tensors, other: Tensors) -> dict[str, float]:
    return _lengths({name: one[name] - tensor for name, tensor in other.items()})


def _lengths(tensors: Tensors) -> dict[str, float]:
    norms: list[Tensor] = [tensor.norm() for tensor in tensors.values()]
    return dict(zip(tensors, torch.stack(norms).tolist(), strict=True))
