"""Runs a callback from the config on a thread of its own, so that neither its pace nor its errors reach training."""

import copy
import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from threading import TIMEOUT_MAX, Condition, Thread
from typing import Any, NamedTuple

from quorumsgd.errors import cause
from quorumsgd.record.callbacks import HOOKS, Callback

log = logging.getLogger("quorumsgd")

RARE_HOOKS = ("went_back", "started", "banned", "finished", "ended")  # never skipped for lack of room or time
MOST_WAITING = 20_000  # calls, of about a kilobyte each
START_SECONDS = 20  # within which an error in building it still refuses the run
ANSWER_SECONDS = 1  # for `wants_evaluation`, the one call whose answer training needs
BACKLOG_SHARE = 2 / 3  # of `closing_seconds`; the rest is kept for `finished` and `ended`


class Call(NamedTuple):
    hook: str
    arguments: tuple[Any, ...]


class BackgroundCallback(Callback):
    """It is built on that thread too, since such things as an SQLite connection serve only their own."""

    def __init__(self, name: str, build: Callable[[], Callback]) -> None:
        self._name = name
        self._changed = Condition()
        self._waiting: deque[Call] = deque()
        self._busy_with = "__init__"
        self._skipped: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._ended_at: float | None = None
        self._is_asked = True
        self._built: Future[Callback] = Future()
        for hook in HOOKS - vars(BackgroundCallback).keys():
            setattr(self, hook, partial(self._enqueue, hook))
        self._thread = Thread(target=self._serve, args=(build,), name=f"callback {name}", daemon=True)
        self._thread.start()
        if wait([self._built], START_SECONDS).done:
            self._built.result()
        else:
            log.warning(f"callback {name} is not built after {START_SECONDS} seconds. Training starts meanwhile.")
            self._built.add_done_callback(self._report_late_failure)

    def wants_evaluation(self, step: int) -> bool:
        if not self._is_asked or not self._built.done() or not self._listens_to("wants_evaluation"):
            return False
        answers: list[Any] = []
        asking = Thread(target=lambda: answers.append(self._make(Call("wants_evaluation", (step,)))), daemon=True)
        asking.start()
        asking.join(ANSWER_SECONDS)
        if not answers:
            self._is_asked = False
            log.warning(f"callback {self._name} is too slow in wants_evaluation, and is not asked after step {step}.")
        return any(answers)

    def ended(self) -> None:
        with self._changed:
            self._ended_at = time.monotonic()
            self._waiting.append(Call("ended", ()))
            self._changed.notify()

    def close(self) -> None:
        """Give it its `closing_seconds` from the run's end, and say what it has missed."""
        if self._ended_at is None:
            self.ended()
        assert self._ended_at is not None
        seconds = self._built.result().closing_seconds if self._is_built else Callback.closing_seconds
        seconds = min(seconds, TIMEOUT_MAX)
        self._thread.join(self._ended_at + BACKLOG_SHARE * seconds - time.monotonic())
        self._skip_all_but(RARE_HOOKS)
        self._thread.join(self._ended_at + seconds - time.monotonic())
        if self._thread.is_alive():
            self._skip_all_but(())
            log.warning(
                f"callback {self._name} is still in {self._busy_with} {seconds:g} seconds after the run's end, and "
                "is left behind. If it is your own and needs longer, raise its closing_seconds."
            )
        if self._skipped:
            log.warning(
                f"callback {self._name} did not get these calls: {_listed(self._skipped)}. "
                "The run's folder has every record."
            )
        if self._failures.total() > len(self._failures):
            log.warning(f"callback {self._name} has failed in these calls: {_listed(self._failures)}.")

    @property
    def _is_built(self) -> bool:
        return self._built.done() and self._built.exception() is None

    def _listens_to(self, hook: str) -> bool:
        if not self._is_built:
            return not self._built.done()
        return getattr(getattr(self._built.result(), hook), "__func__", None) is not getattr(Callback, hook)

    def _enqueue(self, hook: str, *arguments: Any) -> None:
        if not self._listens_to(hook):
            return
        with self._changed:
            if hook in RARE_HOOKS or len(self._waiting) < MOST_WAITING:
                self._waiting.append(Call(hook, copy.deepcopy(arguments)))  # none may change what others are told
                self._changed.notify()
                return
            if not self._skipped:
                log.warning(f"callback {self._name} is {MOST_WAITING:,} calls behind, and misses others meanwhile.")
            self._skipped[hook] += 1

    def _skip_all_but(self, hooks: tuple[str, ...]) -> None:
        with self._changed:
            skipped = [call.hook for call in self._waiting if call.hook not in hooks]
            self._skipped.update(filter(self._listens_to, skipped))
            self._waiting = deque(call for call in self._waiting if call.hook in hooks)

    def _serve(self, build: Callable[[], Callback]) -> None:
        try:
            self._built.set_result(build())
        except BaseException as error:
            self._built.set_exception(error)
            return
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended_at is not None)
                if not self._waiting:
                    return
                call = self._waiting.popleft()
            self._busy_with = call.hook
            self._make(call)

    def _make(self, call: Call) -> Any:
        try:
            return getattr(self._built.result(), call.hook)(*call.arguments)
        except BaseException as error:  # `sys.exit` too, which would only end this thread
            if not self._failures[call.hook]:
                log.warning(f"callback {self._name} has failed in {call.hook} with {cause(error)}. The run goes on.")
            self._failures[call.hook] += 1
            return None

    def _report_late_failure(self, built: "Future[Callback]") -> None:
        error = built.exception()
        if error is not None:
            log.warning(f"callback {self._name} could not be built, and gets nothing: {cause(error)}")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} of {hook}" for hook, count in counts.items())
