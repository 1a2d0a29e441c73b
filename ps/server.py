"""A server's whole run: start or resume, make the steps, save, and finish."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quorumsgd.checkpoint import Checkpoint, Draft
from quorumsgd.config.schema import Config
from quorumsgd.errors import Interrupted
from quorumsgd.messages import Tensors, prefixed, section
from quorumsgd.methods.base import Method
from quorumsgd.metrics import Progress
from quorumsgd.ps.journal import Journal
from quorumsgd.ps.replicas import Behind, Replicas
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.results import write_results
from quorumsgd.ps.rounds import NoQuorum, Rounds
from quorumsgd.ps.validation import ABSURD
from quorumsgd.ps.worker_states import WorkerStates

log = logging.getLogger("quorumsgd")


class Diverged(Exception):
    """The model's numbers have overflowed, so no worker can compute a gradient from it."""


@dataclass
class Server:
    config: Config
    folder: Path
    method: Method
    rounds: Rounds
    journal: Journal
    worker_states: WorkerStates
    progress: Progress
    provenance: dict[str, Any]  # what a resume compares its config with
    preprocessing: dict[str, Any]
    replicas: Replicas | None = None

    def __post_init__(self) -> None:
        self._done = 0
        self._saved: int | None = None
        self._loss: float | None = None
        self._clock_zero = time.monotonic()
        self.rounds.before_attempt = self.worker_states.restore
        self.rounds.after_failure = self._explain_failure

    def run(self, checkpoint: Checkpoint | None) -> None:
        try:
            self._start(checkpoint)
            while self._done < self.config.steps:
                self.rounds.stop.check()
                self._advance()
            self._finish("finished")
        except Diverged:
            log.warning(f"the model diverged at step {self._done}: its loss has overflowed, so the run ends here.")
            self._finish("diverged")
        except (Interrupted, NoQuorum) as reason:
            if self.replicas is None:  # several servers must save the same steps, and they stop at different ones
                self._save()
            self.journal.drain()
            if isinstance(reason, Interrupted):
                raise Interrupted(f"interrupted after step {self._done}. Add --resume to go on.") from None
            raise
        finally:
            self.journal.close()
            self.progress.ended()

    def _start(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self._load(checkpoint.tensors("server"))
            self.rounds.roster.load(checkpoint.state["roster"])
            self._done = self._saved = checkpoint.step
            self._loss = checkpoint.state["loss"]
        self.worker_states.start_from(checkpoint)
        if self.replicas is not None:
            self.replicas.await_peers()
        self.rounds.await_workers(self._done + 1)
        self._clock_zero = time.monotonic() - (checkpoint.state["seconds"] if checkpoint else 0)
        self.progress.started(self._done, self.config.steps, self.config.workers)
        if self.replicas is not None:
            try:
                self.replicas.raise_if_behind(self._done)
            except Behind as others:
                self._catch_up(others)

    def _advance(self) -> None:
        step, config = self._done + 1, self.config
        try:
            scalars = self.method.round(self.rounds, step)
            self.worker_states.stop_restoring()
            scalars |= self._agree(step)
        except Behind as others:
            self._catch_up(others)
            return
        self._done, self._loss = step, scalars["loss"]
        record = {"step": step, **scalars, "seconds": self._seconds(), "lr": self.rounds.optimizer.rate(step)}
        record |= {"replies": len(self.rounds.roster.answering), **self.rounds.take_costs()}
        self.progress.stepped(record, self.rounds.roster.suspects())
        evaluated = self._is_due(config.eval_every) or self.progress.wants_evaluation(step)
        self.journal.record(record, self.rounds.learner.snapshot() if evaluated else None)
        if self._is_due(config.checkpoint_every):
            self._save()

    def _is_due(self, every: int) -> bool:
        return self._done == self.config.steps or every > 0 and self._done % every == 0

    def _agree(self, step: int) -> dict[str, float]:
        if self.replicas is None or step % self.config.agree_every and step < self.config.steps:
            return {}
        state = self._state()
        self.replicas.shelf.publish(step, self.rounds.served(state, step))
        common = self.replicas.agree(step, state)
        self.rounds.learner.load(common)
        return {"drift": float((common["parameters"] - state["parameters"]).norm())}

    def _catch_up(self, others: Behind) -> None:
        assert self.replicas is not None
        log.warning(
            f"server {self.replicas.rank} was at step {self._done}, and takes the others' state of {others.step}."
        )
        self._load(others.state)
        self._done = others.step
        self.worker_states.stop_restoring()
        self.rounds.take_costs()
        self.replicas.shelf.publish(others.step, self.rounds.served(others.state, others.step))

    def _explain_failure(self, gathered: Gathered) -> None:
        """Raise if waiting for a quorum is pointless. Workers can lie about an overflow, so the server looks too."""
        if self.replicas is not None:
            self.replicas.raise_if_behind(self._done)
        if self._done and any(failure.overflow for failure in gathered.failures.values()):
            loss = self.journal.scores(self._done, self.rounds.learner.snapshot)["test_loss"]
            everyone = sum(failure.overflow for failure in gathered.failures.values()) == self.config.workers
            if everyone or not abs(loss) < ABSURD**0.5:
                raise Diverged

    def _save(self) -> None:
        if self._saved == self._done:
            return
        draft = Draft(self.folder / "checkpoint", self._done)
        try:
            draft.add("server", self._state())
            roster = self.rounds.roster
            missing = self.worker_states.save(draft, self._done, roster.answering | roster.rejected)
            if missing & roster.answering and self.rounds.stop.requested:  # the signal has ended workers too
                draft.discard()  # the checkpoint before it resumes exactly, and this one would not
                return
            state = {"seconds": self._seconds(), "loss": self._loss, "roster": roster.export()}
            self.journal.commit(draft, state | self.provenance)
        except BaseException:
            draft.discard()
            raise
        self._saved = self._done

    def _state(self) -> Tensors:
        rule_state = {name: tensor.cpu() for name, tensor in self.rounds.rule_state.items()}
        optimizer = prefixed("optimizer", self.rounds.optimizer.export())
        return self.rounds.learner.snapshot() | optimizer | prefixed("rule", rule_state)

    def _load(self, state: Tensors) -> None:
        self.rounds.learner.load(state)
        self.rounds.optimizer.load(section("optimizer", state))
        self.rounds.rule_state = {name: tensor.clone() for name, tensor in section("rule", state).items()}

    def _finish(self, status: str) -> None:
        scores = self.journal.scores(self._done, self.rounds.learner.snapshot)
        facts: dict[str, Any] = {"status": status, "steps": self._done, "accuracy": None, "loss": self._loss, **scores}
        facts |= {"seconds": self._seconds(), "preprocessing": self.preprocessing}
        write_results(self.folder, self.rounds.learner.model, facts, self.rounds.roster.summary())

    def _seconds(self) -> float:
        return round(time.monotonic() - self._clock_zero, 6)
