"""An optimizer that is an option of a method, beside the config's `optimizer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from quorumsgd.compute.optimizer import FlatOptimizer, Schedule, resolve_optimizer
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Job


class OwnOptimizer:
    """It has a constant rate."""

    def __init__(self, plugin: Plugin, job: Job, clip_grad_norm: float | None = None) -> None:
        self._plugin, self._factory = resolve_optimizer(plugin, job.config._folders, clip_grad_norm)

    def build(self, model: nn.Module) -> FlatOptimizer:
        return FlatOptimizer(model, self._factory, Schedule(lambda _: 1.0))

    def checked(self, model: nn.Module) -> str | dict[str, Any]:
        """Try it on the model, and return it as the resolved config holds it."""
        self._factory(model)
        return self._plugin.as_data()


@contextmanager
def errors_under(key: str) -> Iterator[None]:
    """Make errors about an optimizer name the method's option."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {str(error).replace('optimizer.', f'{key}.')}") from None
