"""The user's own modules that a plug-in's file imports, directly or through each other."""

import ast
import logging
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from quorumsgd.system.syntax_tree import syntax_tree

log = logging.getLogger("quorumsgd")

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


@cache
def imported_files(file: Path, package: str = "") -> list[Path]:
    """An installed module counts only if it is of the plug-in's own `package`. Nothing is run to find out."""
    found, waiting = {file}, [file]
    while waiting:
        for name, path in _imports_of(waiting.pop()):
            is_own = name.partition(".")[0] in ("", package.partition(".")[0]) or not _is_installed(name, path)
            if is_own and path not in found:
                found.add(path)
                waiting.append(path)
    return sorted(found - {file})


def _is_installed(name: str, path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or bool(LIBRARY_FOLDERS.intersection(path.parts)) or name.partition(".")[0] == "quorumsgd"


def _imports_of(file: Path) -> Iterator[tuple[str, Path]]:
    """Also those within functions, and `import_module` of a plain text. A relative one's name starts with a dot."""
    with suppress(SyntaxError, ValueError, OSError):  # such as a compiled module
        nodes = list(ast.walk(syntax_tree(file)))
        optional = {inner for node in nodes if isinstance(node, ast.Try) for inner in ast.walk(node)}
        for node in nodes:
            for name in _names_in(node):
                level, top = len(name) - len(name.lstrip(".")), name.partition(".")[0]
                start = [str(file.parents[min(level, len(file.parents)) - 1])] if level else None
                yield from ((name, path) for path in _files_along(name.lstrip(".").split("."), start))
                if top and node not in optional and not _is_found(top):
                    log.warning(
                        f"{file} imports {top}, which is not on the path, so a change to it makes no cell stale. "
                        "Extend sys.path at the top of the plug-in's file."
                    )


def _is_found(top: str) -> bool:
    return top in sys.modules or top in sys.stdlib_module_names or find_spec(top) is not None


def _names_in(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        stem = "." * node.level + (f"{node.module}." if node.module else "")
        return [stem + alias.name for alias in node.names] + [stem + "__init__"] * (not node.module)
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(("import_module", "__import__")):
        return [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
    return []


def _files_along(parts: list[str], folders: list[str] | None) -> Iterator[Path]:
    """Yield the file of each package on the way to a module, and its own."""
    for part in parts:
        is_top = folders is None
        if is_top and part in sys.builtin_module_names:
            return
        try:
            spec = find_spec(part) if is_top else PathFinder.find_spec(part, folders)
        except (ImportError, ValueError):
            return
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin)
        if not (folders := list(spec.submodule_search_locations or ())):
            return
