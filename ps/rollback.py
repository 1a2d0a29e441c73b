"""Takes a run back to before a liar's work. It keeps points to go back to, in the folder `undo` of the run."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.errors import Halted
from quorumsgd.ps.saving import Saver
from quorumsgd.ps.totals import Totals
from quorumsgd.record.checkpoint import Checkpoint, Draft, newest_sound, remove_drafts, remove_later, saved_steps
from quorumsgd.record.layout import UNDO

log = logging.getLogger("quorumsgd")

EVERY = 20  # steps between points
RECENT, OF_EACH_SPACING, WIDER = 4, 2, 4  # older points lie ever further apart, so their number grows as a logarithm


@dataclass
class UndoPoints:
    """Each is a checkpoint, and only the first waits for the disk. One that a power cut has damaged is passed over."""

    saver: Saver

    @property
    def _folder(self) -> Path:
        return self.saver.folder / UNDO

    def begin_at(self, totals: Totals) -> None:
        remove_drafts(self._folder)
        remove_later(self._folder, totals.done)
        if not saved_steps(self._folder):
            self._add(totals)
            self.saver.recorder.drain()  # so that the next point finds it, and spares it

    def add_if_due(self, totals: Totals) -> None:
        if totals.done % EVERY == 0:
            self._add(totals)

    def latest(self, step: int) -> Checkpoint:
        """Return the newest point or checkpoint up to this step."""
        self.saver.recorder.drain()
        first = min(saved_steps(self._folder), default=0)  # above 0 if the run had finished there, or they were deleted
        if step < first:
            log.warning(f"{self._folder} reaches no further back, so what the liar did until step {first} stays.")
        found = [newest_sound(folder, max(step, first)) for folder in (self._folder, self.saver.folder / "checkpoint")]
        if not any(found):
            raise Halted(
                f"a liar's work must be undone, but {self._folder} has no sound copy of step {step} or an earlier one."
                "\nRestore that folder and add --resume, or start a new run with another --out."
            )
        return max(filter(None, found), key=lambda checkpoint: checkpoint.step)

    def remove(self) -> None:
        remove_later(self._folder, -1)  # the first goes last, in case the run is killed now and then made longer
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, totals: Totals) -> None:
        first = set(saved_steps(self._folder)[-1:])
        draft = Draft(self._folder, totals.done, is_durable=not first)
        draft.spares = steps_to_keep(totals.done) | first
        self.saver.save_as(draft, totals)


def steps_to_keep(step: int) -> set[int]:
    kept, spacing, count = set[int](), EVERY, RECENT
    while spacing <= step:
        kept |= {(step // spacing - older) * spacing for older in range(count)}
        spacing, count = spacing * WIDER, OF_EACH_SPACING
    return kept
