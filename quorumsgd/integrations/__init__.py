"""quorumsgd within other libraries. Each module needs its library, and loads on first use."""

from importlib import import_module
from types import ModuleType

__all__ = ["flower", "lightning", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
