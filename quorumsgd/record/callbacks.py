"""Whoever follows a run: the display, the JSON lines, TensorBoard and Prometheus are each a callback."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

Record = Mapping[str, Any]  # a line of `metrics.jsonl`, `events.jsonl` or `suspicion.jsonl`


class Callback:
    """Override what you need. A callback from the config gets its calls in order, on a thread of its own.

    The run's own callbacks are called directly, and their `recorded`, `evaluated` and `sync` from two threads.
    """

    closing_seconds: float = 30  # how long the run's end waits for one from the config

    def went_back(self, done: int) -> None:
        """The run goes on after this step, so whatever was recorded of later ones is void."""

    def started(self, done: int, steps: int, workers: int) -> None:
        """The workers are there."""

    def wants_evaluation(self, step: int) -> bool:
        """Whether to evaluate this step, besides those that the config names. Answer at once."""
        return False

    def stepped(self, record: Record, suspects: Mapping[int, float]) -> None:
        """This server has just made a step."""

    def recorded(self, record: Record) -> None:
        """Called for each step in order, with its scores if it has any. After `went_back`, later steps come again."""

    def evaluated(self, record: Record) -> None:
        """Called after `recorded`, for a step that this server has evaluated."""

    def happened(self, event: Record) -> None: ...

    def judged(self, suspicion: Record) -> None: ...

    def banned(self, ranks: Sequence[int]) -> None:
        """These are all the banned workers, at the start and after each ban."""

    def sync(self) -> None:
        """A checkpoint is about to be committed, and must not outrun what was recorded."""

    def finished(self, summary: Record) -> None:
        """The run has its result."""

    def ended(self) -> None:
        """Called last, however the run ends."""


HOOKS = {name for name, value in vars(Callback).items() if callable(value) and not name.startswith("_")}


class Callbacks(Callback):
    """Passes each call on to all of these, in order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        for hook in HOOKS - vars(Callbacks).keys():
            setattr(self, hook, partial(self._tell_each, hook))

    def _tell_each(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)

    def wants_evaluation(self, step: int) -> bool:
        return any(callback.wants_evaluation(step) for callback in self._callbacks)

    def ended(self) -> None:
        with ExitStack() as stack:  # each is told, even if one fails
            for callback in self._callbacks:
                stack.callback(callback.ended)
