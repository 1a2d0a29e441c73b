"""The Python files of the user's own model. A trained model's folder keeps them, so that it loads on any host."""

import ast
import filecmp
import importlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from quorumsgd.errors import is_users
from quorumsgd.registry.table import is_from_a_program
from quorumsgd.system.syntax_tree import syntax_tree


def code_root(name: str) -> Path | None:
    """Return the folder from which a model's module is imported, or None if it is installed or has no file."""
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source).parent
    file = getattr(sys.modules.get(source), "__file__", None)
    if is_from_a_program(name) or not file or not is_users(file):
        return None
    depth = source.count(".") + (Path(file).name == "__init__.py")
    return Path(file).absolute().parents[depth]


def copy_code(name: str, root: Path, target: Path) -> None:
    """Copy the model's file, and all that it imports from the same folder."""
    source = name.rpartition(":")[0]
    waiting = [Path(source)] if source.endswith(".py") else list(_files_of(source, root))
    copied = set()
    while waiting:
        file = waiting.pop()
        if file in copied:
            continue
        copied.add(file)
        relative = file.relative_to(root)
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / relative)
        for module in _imported_by(file, relative.parent.parts):
            waiting += _files_of(module, root)


@contextmanager
def importing(name: str, origin: Path, copy: Path) -> Iterator[str]:
    """Yield the name under which the model is found as it was in training.

    The original files serve while they are unchanged, since they may read others beside them.
    """
    files = [file.relative_to(copy) for file in copy.rglob("*.py")]
    root = origin if all(_are_alike(origin / file, copy / file) for file in files) else copy
    packages = {file.parts[0].removesuffix(".py") for file in files}
    strangers = {package for package in packages if not _is_loaded_from(package, root)}
    set_aside = _take_modules(strangers)  # such as another model's `layers`
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        source, _, attribute = name.rpartition(":")
        yield f"{root / Path(source).name}:{attribute}" if source.endswith(".py") else name
    finally:
        sys.path.remove(str(root))
        _take_modules(strangers)
        sys.modules.update(set_aside)


def _imported_by(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    """A name after `from ... import` may be a module too."""
    try:
        tree = syntax_tree(file)
    except (SyntaxError, ValueError):  # so it was never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*above, node.module, alias.name])) for alias in node.names)


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Yield those of a module and of its packages, unless the name stands for something else in this process."""
    parts = module.split(".")
    if parts[0] == "quorumsgd" or parts[0] in sys.modules and not _is_loaded_from(parts[0], root):
        return
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))


def _is_loaded_from(package: str, root: Path) -> bool:
    module = sys.modules.get(package)
    places = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
    return any(Path(place).parent.resolve() == root.resolve() for place in places if place)


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def _are_alike(one: Path, other: Path) -> bool:
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False
