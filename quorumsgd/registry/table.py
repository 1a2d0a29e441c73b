"""Finding a plug-in by name: a built-in one, a registered one, or the user's `file.py:attribute`."""

import hashlib
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from quorumsgd.errors import InputError, cause, shown, suggest
from quorumsgd.registry.entry import Entry, Given
from quorumsgd.registry.options import locate

Factory = TypeVar("Factory", bound=Callable[..., Any])

_USER_PREFIX = "_quorumsgd_user_"
GIVEN = "python object:"

# Functions and classes that a script or notebook put straight into a config, by the name that stands for them.
LIVE_OBJECTS: dict[str, Callable[..., Any]] = {}


def name_live_object(factory: Callable[..., Any]) -> str:
    name = f"{getattr(factory, '__module__', '')}:{getattr(factory, '__qualname__', type(factory).__name__)}"
    stem, copy = name, 1
    while LIVE_OBJECTS.setdefault(name, factory) is not factory:
        if hasattr(factory, "__qualname__") and "<" not in name:  # a definition that was run again
            LIVE_OBJECTS[name] = factory
        else:
            copy += 1
            name = f"{stem}#{copy}"
    return name


def name_given_object(value: Any) -> str:
    """A resume takes another object of the same type for the same one, so its number is no part of the job."""
    for name, known in LIVE_OBJECTS.items():
        if isinstance(known, Given) and known.value is value:
            return name
    name = f"{GIVEN}{type(value).__name__}#{len(LIVE_OBJECTS)}"
    LIVE_OBJECTS[name] = Given(value)
    return name


def is_from_a_program(name: str) -> bool:
    """Whether only the Python program that has started a run has this plug-in."""
    return name.startswith((GIVEN, "__main__:")) or "<" in name


def is_built(value: Any) -> bool:
    """Whether it is a model, loss, data set or the like itself, and not something that builds one."""
    is_module = hasattr(value, "state_dict") and not isinstance(value, type)
    return is_module or not callable(value) and not isinstance(value, str | bytes | int | float | Path | None)


@lru_cache
def normalise(name: str) -> str:
    """Return the form in which `Multi-Krum`, `MultiKrum` and `multi_krum` are equal. 1_6 stays apart from 16."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", re.sub(r"[-_\s]+", "_", name.lower()))


class Registry:
    def __init__(
        self,
        kind: str,
        *packages: str,
        supplied: tuple[str, ...] = (),
        offered: tuple[str, ...] = (),
        takes_objects: bool = False,
    ) -> None:
        self.kind, self.takes_objects = kind, takes_objects
        self._packages = packages
        self._supplied, self._offered = supplied, offered
        self._by_spelling: dict[str, Entry] = {}
        self._discovered = False
        self._costly: list[Callable[[], None]] = []

    def register(self, name: str, *aliases: str, **traits: Any) -> Callable[[Factory], Factory]:
        if not isinstance(name, str) or not normalise(name).replace("_", "").isalnum():
            raise InputError(
                f"a {self.kind} cannot be named {shown(name)}. Pass a name of letters, digits and underscores."
            )

        def add(factory: Factory) -> Factory:
            self.add(Entry(name, factory, self._supplied, aliases, traits, self._offered))
            return factory

        return add

    def add(self, entry: Entry) -> None:
        """Add an entry. The user's may be defined again, as in a notebook, but never replace a built-in one."""
        if not entry.built_in:
            self._discover()
        for spelling in map(normalise, (entry.name, *entry.aliases)):
            taken = self._by_spelling.get(spelling)
            if taken is not None and taken.built_in:
                raise InputError(f"the {self.kind} name {entry.name} is taken by {taken.name}. Choose another name.")
            self._by_spelling[spelling] = entry

    def when_needed(self, register_more: Callable[[], None]) -> None:
        """Put off registrations that need a slow import until a name is not found, or all are listed."""
        self._costly.append(register_more)

    def entries(self) -> list[Entry]:
        self._discover()
        while self._costly:
            self._costly.pop()()
        return sorted(set(self._by_spelling.values()), key=lambda entry: entry.name)

    def own(self) -> list[Entry]:
        """Return what the user has registered, without importing the built-in plug-ins."""
        return [entry for entry in self._by_spelling.values() if not entry.built_in]

    def find(self, name: str, key: str, folders: Sequence[Path] = ()) -> Entry:
        """Return the entry for a name that stood under the config key `key`."""
        if ":" in name:
            return self._load(name.strip(), key, folders)
        self._discover()
        names = [] if normalise(name) in self._by_spelling else [entry.name for entry in self.entries()]
        if entry := self._by_spelling.get(normalise(name)):
            return entry
        raise InputError(f"{key}: there is no {self.kind} named {shown(name)}. {suggest(name, names)}")

    def _discover(self) -> None:
        if self._discovered:
            return
        for package in self._packages:
            for module in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", [])):
                if not module.ispkg:
                    importlib.import_module(f"{package}.{module.name}")
        self._discovered = True

    def _load(self, reference: str, key: str, folders: Sequence[Path]) -> Entry:
        if reference in LIVE_OBJECTS:
            return Entry(reference, LIVE_OBJECTS[reference], self._supplied, offered=self._offered)
        if reference.startswith(GIVEN):
            raise InputError(f"{key} was an object in a Python program. Pass it again there, or set {key}.")
        source, _, attribute = reference.rpartition(":")
        if source.endswith(".py"):
            source = str(locate(Path(source), folders))
            if not Path(source).is_file():
                raise InputError(f"{key}: there is no file {source}. Mend the path.")
        try:
            module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        except (Exception, SystemExit) as error:
            raise InputError(f"{key}: importing {source} failed with {cause(error)}") from error
        try:
            factory: Any = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            names = [name for name, value in vars(module).items() if callable(value)]
            raise InputError(f"{key}: {source} defines no {shown(attribute)}. {suggest(attribute, names)}") from None
        if self.takes_objects and is_built(factory):
            factory = Given(factory)
        if not callable(factory):
            raise InputError(f"{key}: {attribute} in {source} is not a function or class. Name one that is.")
        return Entry(f"{source}:{attribute}", factory, self._supplied, offered=self._offered)


def is_importing() -> bool:
    """Whether the calling code runs because a plug-in's file is being imported."""
    return any(frame.f_code is Registry._load.__code__ for frame, _ in traceback.walk_stack(None))


def forget_user_files() -> None:
    """Have the next use of each `file.py:attribute` run its file again."""
    for name in [name for name in sys.modules if name.startswith(_USER_PREFIX)]:
        del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    """Import a file once per content, under a name that cannot clash with an installed module."""
    source = path.read_bytes()
    name = f"{_USER_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for its sibling modules; last, so that they shadow nothing
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
