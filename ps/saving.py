"""Makes checkpoints, and says whether each is complete: whether a resume from it is the run that was stopped."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quorumsgd.messages import EXPORT, Failure
from quorumsgd.ps.events import workers_text
from quorumsgd.ps.panel import Panel
from quorumsgd.ps.roster import Roster
from quorumsgd.ps.state import SavedState
from quorumsgd.ps.tallies import Tallies
from quorumsgd.ps.totals import Totals
from quorumsgd.ps.verify.base import Verifier
from quorumsgd.ps.worker_states import WorkerStates
from quorumsgd.record.best import Best
from quorumsgd.record.checkpoint import Checkpoint, Draft, parts_needed_in
from quorumsgd.record.evaluation import Recorder
from quorumsgd.record.parts import remove_parts_under
from quorumsgd.transport.base import StopRequest

log = logging.getLogger("quorumsgd")


@dataclass
class Saver:
    folder: Path
    provenance: dict[str, Any]  # what a resume compares its job with
    state: SavedState
    worker_states: WorkerStates | None  # none where the shards are pooled, since workers then keep nothing
    verifier: Verifier
    roster: Roster
    tallies: Tallies
    recorder: Recorder
    stop: StopRequest
    best: Best | None
    panel: Panel

    def __post_init__(self) -> None:
        self._last: int | None = None
        self._last_complete: int | None = None
        self._have_lacked: set[int] = set()

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """Load a checkpoint. None is the start."""
        self.state.go_back_to(checkpoint)
        self._last = checkpoint.step if checkpoint else None
        self._last_complete = self._last if checkpoint and checkpoint.is_complete else None
        if self.best is not None:
            self.best.go_back_to(checkpoint)
        self.tallies.load(checkpoint.state["roster"] if checkpoint else [])
        self.verifier.load(checkpoint.state if checkpoint else {})
        self.panel.load(checkpoint.state if checkpoint else {})
        if self.worker_states is not None:
            self.worker_states.start_from(self._last or 0, checkpoint)

    def save(self, totals: Totals, again: bool = False) -> None:
        if not again and self._last == totals.done:
            return
        is_complete = self.save_as(Draft(self.folder / "checkpoint", totals.done), totals)
        if is_complete is not None:
            self._last = totals.done
        if is_complete:
            self._last_complete = totals.done

    def tidy(self) -> None:
        """Remove the shards' parts that no checkpoint needs any more."""
        self.state.tidy()
        remove_parts_under(self.folder, parts_needed_in(self.folder))

    def save_as(self, draft: Draft, totals: Totals) -> bool | None:
        """Return whether it is complete, or None if it is not saved."""
        try:
            facts = self.state.add_to(draft)
            lacking = self._add_workers(draft, totals.done)
            if self._signal_ended_them(lacking):
                log.warning(f"step {totals.done} is not saved, since the signal has ended {workers_text(lacking)} too.")
                draft.discard()
                return None
            is_complete = self._judge(lacking, totals.done)
            if not is_complete and self._last_complete is not None:
                draft.spares.add(self._last_complete)
            facts |= totals.export() | self.verifier.export() | self.panel.export()
            facts |= {"roster": self.tallies.export(), "complete": is_complete}
            if self.best is not None:
                self.recorder.drain()
                facts |= self.best.add_to(draft)
            self.recorder.commit(draft, facts | self.provenance)
        except BaseException:
            draft.discard()
            raise
        return is_complete

    def _add_workers(self, draft: Draft, step: int) -> dict[int, Failure]:
        """Return why the draft lacks the state of a worker that took part in the step, for each such worker."""
        if self.worker_states is None:
            return {}
        roster, caller = self.roster, self.roster.caller
        absent = {rank for rank, failure in roster.failing.items() if failure.kind != "rejected"}
        ranks = (roster.reachable() | roster.with_state) - absent  # one that is late must not hold it up
        ranks -= roster.barred()
        caller.free_for_saving(ranks)
        lacking = self.worker_states.export(draft, step, ranks, roster.with_state)
        roster.events.timed(step, EXPORT, caller.take_timings(), {})
        return lacking

    def _signal_ended_them(self, lacking: Mapping[int, Failure]) -> bool:
        """Then an earlier checkpoint, or else the start, resumes exactly. Up to f may be gone by their own fault."""
        lost = {rank for rank, failure in lacking.items() if failure.kind == "lost"}
        return self.stop.requested and len(lost - self.roster.gone) > self.roster.options.f

    def _judge(self, lacking: Mapping[int, Failure], step: int) -> bool:
        """Return whether the checkpoint is complete.

        Up to f workers may refuse their state. One that is gone or silent spoils a checkpoint, but only the first
        time, so that no worker can keep every resume at an old one.
        """
        for rank, failure in sorted(lacking.items()):
            text = f"the checkpoint of step {step} lacks the state of worker {rank}: {failure.detail}"
            self.roster.events.warn_once(rank, text, topic="saving")
        newly_gone = {rank for rank, failure in lacking.items() if failure.kind != "rejected"} - self._have_lacked
        self._have_lacked |= lacking.keys()
        self.roster.with_state -= lacking.keys()
        return len(lacking) <= self.roster.options.f and not newly_gone
