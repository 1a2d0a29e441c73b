"""Keeps numpy's BLAS on one thread while a rule works on its n x n matrices.

OpenBLAS starts a thread for each core, whatever torch is told. On matrices this small they mostly wait for each other,
and on a busy host each wait lasts a time slice.
"""

import os
import threading
from contextlib import ContextDecorator
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> list[Any]:
    """Return those with threads of their own. One that is built on OpenMP follows torch's count already."""
    return list(ThreadpoolController().select(threading_layer="pthreads").lib_controllers)


class _OneThread(ContextDecorator):
    """The count belongs to the whole process, so the first to enter lowers it, and the last to leave puts it back."""

    def __init__(self) -> None:
        self._lowered: dict[Any, int] = {}
        self._forget_other_threads()
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            for library in _libraries():
                if (count := library.get_num_threads()) > 1:
                    self._lowered[library] = count
                    library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            while self._lowered and not self._inside:
                library, count = self._lowered.popitem()
                library.set_num_threads(count)

    def _forget_other_threads(self) -> None:
        self._lock, self._inside = threading.Lock(), 0


one_blas_thread = _OneThread()
