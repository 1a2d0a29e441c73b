"""Evaluation, metrics and checkpoint commits, kept in order on a thread of their own so that training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from threading import Semaphore
from typing import Any

import torch

from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.checkpoint import Draft

Snapshot = dict[str, torch.Tensor]
Evaluate = Callable[[int, Snapshot], dict[str, float]]  # of a step's model
MOST_SNAPSHOTS = 2  # that may wait for evaluation; beyond that training waits, so that memory stays bounded


def background_thread(torch_threads: int) -> Executor:
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch_threads,))


class Recorder:
    def __init__(self, evaluate: Evaluate, callbacks: Callback, thread: Executor) -> None:
        self._evaluate, self._callbacks, self._thread = evaluate, callbacks, thread
        self._jobs: deque[Future[Any]] = deque()
        self._snapshots = Semaphore(MOST_SNAPSHOTS)
        self._last_commit: Future[None] | None = None
        self._failure: BaseException | None = None
        self._scores: tuple[int, dict[str, float]] | None = None

    def record(self, record: Record, snapshot: Snapshot | None = None) -> None:
        """Write a step's line, with the evaluation of the snapshot if there is one."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        if snapshot is not None:
            self._snapshots.acquire()
            self._submit(self._write_evaluated, record, snapshot).add_done_callback(lambda _: self._snapshots.release())
        elif self._jobs:
            self._submit(self._callbacks.recorded, record)
        else:
            self._callbacks.recorded(record)

    def commit(self, draft: Draft, state: dict[str, Any]) -> None:
        """Commit a checkpoint once the metrics up to its step are on disk."""
        if self._last_commit is not None:
            self._last_commit.result()
        self._last_commit = self._submit(self._commit, draft, state)
        self._last_commit.add_done_callback(lambda _: draft.discard())

    def scores(self, step: int, snapshot: Callable[[], Snapshot]) -> dict[str, float]:
        """Return the evaluation of the model at this step, which is the current one."""
        self.drain()
        if self._scores is None or self._scores[0] != step:
            self._scores = step, self._evaluate(step, snapshot())
        return self._scores[1]

    def go_back(self) -> None:
        """The steps that are made again may give other models."""
        self.drain()
        self._scores = None

    def drain(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, job: Callable[..., None], *arguments: Any) -> "Future[None]":
        """Queue a job that runs only if the one before it succeeded, so that no checkpoint outruns the metrics."""
        before = self._jobs[-1] if self._jobs else None

        def run() -> None:
            self._failure = self._failure or (before.exception() if before else None)
            if self._failure is None:
                job(*arguments)

        self._jobs.append(self._thread.submit(run))
        return self._jobs[-1]

    def _write_evaluated(self, record: Record, snapshot: Snapshot) -> None:
        self._scores = record["step"], self._evaluate(record["step"], snapshot)
        record = {**record, **self._scores[1]}
        self._callbacks.recorded(record)
        self._callbacks.evaluated(record)

    def _commit(self, draft: Draft, state: dict[str, Any]) -> None:
        if draft.is_durable:
            self._callbacks.sync()
        draft.commit(state)
