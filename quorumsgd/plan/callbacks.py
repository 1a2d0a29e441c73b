"""`callbacks`: those that the config names."""

import inspect
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from quorumsgd.config.load import config_data
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.plan.chosen_plugin import choose
from quorumsgd.record.background_callback import BackgroundCallback
from quorumsgd.record.callbacks import HOOKS, Callback
from quorumsgd.registry import CALLBACKS
from quorumsgd.registry.entry import Given

_SHOWN = "started, recorded, evaluated, happened or finished"


def check_callback(plugin: Plugin, folders: Sequence[Path]) -> None:
    """It is built only on the server, since that may start threads or reach a service."""
    entry = choose(CALLBACKS, plugin, "callbacks", folders).entry
    extra = entry.traits.get("extra")
    if extra and find_spec(extra) is None:
        raise InputError(f"callback {entry.name} needs {extra}. Run: pip install 'quorumsgd[{extra}]'")
    if isinstance(entry.factory, Given):
        _check_kind(entry.name, type(entry.factory.value))
    elif inspect.isclass(entry.factory):
        _check_kind(entry.name, entry.factory)


def build_callback(config: Config, plugin: Plugin, folder: Path) -> BackgroundCallback:
    chosen = choose(CALLBACKS, plugin, "callbacks", config._folders)

    def build() -> Callback:
        built: Callback = chosen(folder=folder, config=config_data(config))
        _check_kind(plugin.name, type(built))
        return built

    return BackgroundCallback(plugin.name, build)


def _check_kind(name: str, kind: type) -> None:
    if not issubclass(kind, Callback) or all(getattr(kind, hook) is getattr(Callback, hook) for hook in HOOKS):
        raise InputError(f"callback {name} would never be called. Subclass quorumsgd.Callback, and override {_SHOWN}.")
