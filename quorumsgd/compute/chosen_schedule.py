"""The schedule that a config names: one of `schedules.py`, the user's own, or one of torch's schedulers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from quorumsgd.compute.optimizer import OptimizerFactory, Schedule
from quorumsgd.compute.torch_schedulers import Replay
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError, QuorumError, cause
from quorumsgd.registry import SCHEDULES

STEPS_TRIED = 20_000  # of a torch scheduler, which may raise beyond its own length


def resolve_schedule(
    plugin: Plugin, key: str, total: int, optimizer: Callable[[], OptimizerFactory], folders: Sequence[Path]
) -> Schedule:
    """Return the schedule over `total` steps.

    Args:
        key: the config key that names it, for errors.
        optimizer: gives what one of torch's schedulers is to drive. No other schedule calls it.
    """
    entry = SCHEDULES.find(plugin.name, key, folders)
    arguments = entry.read(plugin.options, key, folders)

    def call(**supplied: Any) -> Any:
        try:
            return entry.call(arguments, total=total, **supplied)
        except QuorumError:
            raise
        except Exception as error:
            raise InputError(f"{key} {entry.name} failed with {cause(error)}") from error

    if "optimizer" not in entry.parameters:
        schedule = Schedule(lambda done: float(call(done=done)))
        schedule(0)
        return schedule
    replay = Replay(f"{key} {entry.name}", lambda built: call(optimizer=built), optimizer())
    replay.factor(min(total - 1, STEPS_TRIED))
    return Schedule(replay.factor, replay.settings, replay.cycles_momentum)
