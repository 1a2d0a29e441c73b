"""An executor for where nothing could overlap."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


class SameThread(Executor):
    """It runs each job at once, and a job that fails raises at once."""

    def submit(self, job: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_result(job(*arguments, **keywords))
        return future
