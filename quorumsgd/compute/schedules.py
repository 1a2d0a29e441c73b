"""Schedules: the learning rate's factor once `done` of `total` steps are made. They keep no state."""

import math

from quorumsgd.registry import SCHEDULES
from quorumsgd.registry.options import Count, Index, Positive, Share


def _ramp(done: int, warmup: int) -> float:
    return min(1, (done + 1) / warmup) if warmup else 1


def _progress(done: int, warmup: int, steps: int) -> float:
    return min(1, max(0, done - warmup) / max(1, steps - warmup))


@SCHEDULES.register("constant", "none")
def constant(done: int, warmup: Index = 0) -> float:
    """Keeps the optimizer's learning rate, after rising to it in a straight line over the first `warmup` steps."""
    return _ramp(done, warmup)


@SCHEDULES.register("multi_step")
def multi_step(done: int, milestones: list[Count], gamma: Positive = 0.1, warmup: Index = 0) -> float:
    """Multiplies the rate by `gamma` after each of the steps in `milestones`."""
    return _ramp(done, warmup) * gamma ** sum(done >= milestone for milestone in milestones)


@SCHEDULES.register("step")
def step(done: int, step_size: Count, gamma: Share = 0.1, warmup: Index = 0) -> float:
    """Multiplies the rate by `gamma` after every `step_size` steps."""
    return _ramp(done, warmup) * gamma ** (done // step_size)


@SCHEDULES.register("exponential")
def exponential(done: int, gamma: Share, warmup: Index = 0) -> float:
    """Multiplies the rate by `gamma` after every step."""
    return _ramp(done, warmup) * gamma**done


@SCHEDULES.register("cosine")
def cosine(done: int, total: int, steps: Count | None = None, final: Share = 0.0, warmup: Index = 0) -> float:
    """Falls along half a cosine to `final` times the rate, over `steps` steps or else the whole run."""
    remaining = (1 + math.cos(math.pi * _progress(done, warmup, steps or total))) / 2
    return _ramp(done, warmup) * (final + (1 - final) * remaining)


@SCHEDULES.register("linear")
def linear(done: int, total: int, steps: Count | None = None, final: Share = 0.0, warmup: Index = 0) -> float:
    """Falls in a straight line to `final` times the rate, over `steps` steps or else the whole run."""
    return _ramp(done, warmup) * (1 - (1 - final) * _progress(done, warmup, steps or total))
