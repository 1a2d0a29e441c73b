import ast
import gc
from pathlib import Path


def syntax_tree(file: Path) -> ast.Module:
    """CPython 3.11 raises a SystemError if a finalizer, or a thread that one lets in, parses code meanwhile."""
    source, was_collecting = file.read_bytes(), gc.isenabled()
    gc.disable()
    try:
        return ast.parse(source)
    finally:
        if was_collecting:
            gc.enable()
