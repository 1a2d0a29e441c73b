"""A plug-in may gain an option with a default. What was stored before then still describes the same job."""

from collections.abc import Iterator, Mapping
from typing import Any

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.record.migrations import former_options
from quorumsgd.registry import METRICS, REGISTRY_OF_KEY, RULES

_REGISTRIES = REGISTRY_OF_KEY | {"rule": RULES, "model_rule": RULES, "metrics": METRICS}
Place = tuple[str, int]  # a config key, and the place in its chain
OptionNames = Mapping[Place, frozenset[str]]


def plugins_in(config: Config) -> Iterator[tuple[Place, Plugin]]:
    for key in _REGISTRIES:
        value = getattr(config, key)
        for place, plugin in enumerate(value if isinstance(value, tuple) else [value]):
            yield (key, place), plugin


def option_names(stored: Config) -> OptionNames:
    return {place: frozenset(plugin.options) for place, plugin in plugins_in(stored)}


def without_added_options(config: Config, known: OptionNames) -> Config:
    """Leave out each option of a resolved config that a stored one did not know, if it has its default."""
    changes: dict[str, Any] = {}
    for (key, place), plugin in plugins_in(config):
        defaults = {} if not plugin.options else _REGISTRIES[key].find(plugin.name, key, config._folders).defaults
        defaults = defaults | former_options(config, key, plugin)
        added = defaults.keys() - known.get((key, place), ())
        kept = {name: value for name, value in plugin.options.items() if name not in added or value != defaults[name]}
        is_chain = isinstance(getattr(config, key), tuple)
        changes[key] = (*changes.get(key, ()), Plugin(plugin.name, kept)) if is_chain else Plugin(plugin.name, kept)
    return config.model_copy(update=changes)
