"""Train a PyTorch model across workers of which some lie, break or vanish.

The names in `__all__` are the public API. They load on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quorumsgd.version import __version__ as __version__

__all__ = [
    "Aggregator",
    "Callback",
    "Config",
    "QuorumError",
    "aggregate",
    "ddp_hook",
    "join",
    "load",
    "protect",
    "register_attack",
    "register_preaggregator",
    "register_rule",
    "run",
]

if TYPE_CHECKING:
    from quorumsgd.aggregators.aggregator import Aggregator
    from quorumsgd.aggregators.api import aggregate
    from quorumsgd.aggregators.custom import register_preaggregator, register_rule
    from quorumsgd.attacks.custom import register_attack
    from quorumsgd.config.schema import Config
    from quorumsgd.ddp.api import ddp_hook, protect
    from quorumsgd.errors import QuorumError
    from quorumsgd.inference.loading import load
    from quorumsgd.launch.api import run
    from quorumsgd.launch.join import join
    from quorumsgd.record.callbacks import Callback

_HOMES = {
    "Aggregator": "aggregators.aggregator",
    "Callback": "record.callbacks",
    "Config": "config.schema",
    "QuorumError": "errors",
    "aggregate": "aggregators.api",
    "ddp_hook": "ddp.api",
    "join": "launch.join",
    "load": "inference.loading",
    "protect": "ddp.api",
    "register_attack": "attacks.custom",
    "register_preaggregator": "aggregators.custom",
    "register_rule": "aggregators.custom",
    "run": "launch.api",
}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return import_module("quorumsgd.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'quorumsgd' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"quorumsgd.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
