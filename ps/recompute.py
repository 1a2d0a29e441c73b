"""Repeats a worker's computation on the server, and tells a false reply from one that was only rounded otherwise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quorumsgd.errors import Halted
from quorumsgd.hardware.devices import move
from quorumsgd.hardware.gpus import use_device
from quorumsgd.messages import ROW, Message, Tensors, is_model
from quorumsgd.methods.base import Method, Site

# How far each parameter is moved, as a share of itself, to see what rounding can do. Each is several times the
# rounding error of a layer in that precision.
JITTER = {"float32": 2.0**-15, "float16": 2.0**-11, "bfloat16": 2.0**-8}
JITTER_DRAWS = 8
JITTER_MARGIN = 2.0
UNREPEATABLE = 0.1  # of a reply's length: more than a GPU's order of summing changes, even where it tips a ReLU


@dataclass(frozen=True)
class Recomputer:
    method: Method
    site_of: Callable[[int], Site]  # an honest worker of this rank, on a learner of the server's
    tolerance: float

    def reply(self, rank: int, request: Message) -> Tensors:
        """Return the tensors of the honest reply, as they would arrive."""
        site = self.site_of(rank)
        use_device(site.learner.device)  # it runs on a thread of its own
        tensors = dict(self.method.handle(site, request, {}).tensors)
        if site.job.config.wire == "bfloat16":
            tensors[ROW] = tensors[ROW].bfloat16().to(site.learner.dtype)
        return tensors

    def mismatch(self, rank: int, request: Message, claimed: Tensors, honest: Tensors) -> str | None:
        """Say how a reply differs from the honest one, unless rounding explains it.

        No fixed tolerance would do: the last bit can tip a ReLU or a maximum, which changes a small model's gradient
        by several percent. So a reply beyond the tolerance is false only if jittering the model moves the honest reply
        by much less.
        """
        gaps, lengths = _distances(claimed, honest), _lengths(honest)
        excess = {name: gap - self.tolerance * lengths[name] for name, gap in gaps.items()}
        excess = {name: beyond for name, beyond in excess.items() if beyond > 0}
        if not excess:
            return None
        for explained in self._explained_by_rounding(rank, request, honest):
            excess = {name: beyond for name, beyond in excess.items() if beyond > explained[name]}
            if not excess:
                return None
        name = next(iter(excess))
        return f"its {name} and the server's own lie {gaps[name]:.3g} apart, at a length of {lengths[name]:.3g}"

    def _explained_by_rounding(self, rank: int, request: Message, honest: Tensors) -> Iterator[dict[str, float]]:
        site = self.site_of(rank)
        learner = site.learner
        is_narrow = any(parameter.dtype == torch.bfloat16 for parameter in learner.model.parameters())
        jitter = JITTER["bfloat16" if is_narrow else site.job.config.precision]
        models = {
            name: move(tensor, learner.device).to(learner.dtype)
            for name, tensor in request.tensors.items()
            if is_model(name)
        }
        # A gradient that has all but vanished is nothing but rounding, and so small a difference cannot move the model.
        yield dict.fromkeys(honest, torch.finfo(torch.float32).eps * max(_lengths(models).values()))
        yield {name: JITTER_MARGIN * change for name, change in self._repeat(rank, request, honest).items()}
        generator = torch.Generator(learner.device).manual_seed(request.step)
        for _ in range(JITTER_DRAWS):
            noise = torch.randn(learner.size, generator=generator, device=learner.device, dtype=learner.dtype)
            for signed in (jitter, -jitter):  # one of the two is on the far side of a kink that lies close by
                moved = {name: model.addcmul(model, noise, value=signed) for name, model in models.items()}
                jittered = replace(request, tensors={**request.tensors, **moved})
                changes = _distances(reply := self.reply(rank, jittered), honest)
                if self._is_large(changes, honest):
                    self._repeat(rank, jittered, reply)
                yield {name: JITTER_MARGIN * change for name, change in changes.items()}

    def _repeat(self, rank: int, request: Message, earlier: Tensors) -> dict[str, float]:
        """Return how far a second computation lies from the first. Chance in it would pass for rounding, or a lie."""
        changes = _distances(self.reply(rank, request), earlier)
        if self._is_large(changes, earlier):
            raise Halted(
                f"at step {request.step}, the server computed the reply of worker {rank} twice and got two results, so "
                "it cannot audit this job.\nMake the data, the model and the loss draw only from the seeded "
                "generators and keep state only in buffers, then add --resume. Or start a run without audit."
            )
        return changes

    def _is_large(self, changes: dict[str, float], reply: Tensors) -> bool:
        share = max(self.tolerance, UNREPEATABLE)
        return any(changes[name] > share * length for name, length in _lengths(reply).items())


def _distances(one: Tensors, other: Tensors) -> dict[str, float]:
    return _lengths({name: one[name] - tensor for name, tensor in other.items()})


def _lengths(tensors: Tensors) -> dict[str, float]:
    norms: list[Tensor] = [tensor.norm() for tensor in tensors.values()]
    return dict(zip(tensors, torch.stack(norms).tolist(), strict=True))
