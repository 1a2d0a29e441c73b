"""A server's whole run: start or resume, make the steps, save, and finish."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quorumsgd.errors import Diverged, Halted, Interrupted
from quorumsgd.messages import Tensors
from quorumsgd.ps.divergence import DivergenceCheck
from quorumsgd.ps.replicas.agreement import Ahead, Behind, Replicas
from quorumsgd.ps.replicas.published_states import Progress
from quorumsgd.ps.round import Round
from quorumsgd.ps.saving import Saver
from quorumsgd.ps.totals import Totals
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.checkpoint import Checkpoint, remove_later
from quorumsgd.record.evaluation import Recorder
from quorumsgd.record.resume import Start
from quorumsgd.record.summary import write_results
from quorumsgd.transport.base import StopRequest

log = logging.getLogger("quorumsgd")

SUSPICION_EVERY = 10  # steps in a line of suspicion.jsonl


@dataclass(frozen=True)
class ServerOptions:
    steps: int
    workers: int
    rule_f: int
    round_f: int | None
    eval_every: int
    checkpoint_every: int
    early_stop: int | None


@dataclass
class Server:
    options: ServerOptions
    start: Start
    round: Round
    saver: Saver
    recorder: Recorder
    callbacks: Callback
    divergence: DivergenceCheck
    replicas: Replicas | None
    stop: StopRequest
    notes: Callable[[int], dict[str, Any]]  # what the summary says besides the scores, after so many steps

    def __post_init__(self) -> None:
        self.state, self.best, self.worker_states = self.saver.state, self.saver.best, self.saver.worker_states
        self.roster, self.tallies = self.saver.roster, self.saver.tallies
        self._totals = Totals(self.options.rule_f, self.options.round_f)
        self._has_started = False
        self._initial_scores: dict[str, float] = {}
        # Where it may start. Step 0 is an option only until the second checkpoint, so that no liar can undo more.
        self._starts: dict[int, Checkpoint | None] = {each.step: each for each in self.start.checkpoints}
        self._initial: Tensors | None = None
        if not self._starts or self.replicas and max(self._starts) <= self.options.checkpoint_every:
            self._starts.setdefault(0, None)
            self._initial = self.state.state_dict() if self.replicas else None

    def run(self) -> None:
        self._initial_scores = self.recorder.scores(0, self.state.learner.snapshot)
        self.divergence.at_start()
        try:
            self._go_back(max(self._starts))
            self._train()
            self.divergence.at_end(self._totals.done)
            self._finish("finished")
        except Diverged as evidence:
            log.warning(f"the model diverged at step {self._totals.done}, so the run ends here: {evidence}.")
            self._finish("diverged")
        except (Interrupted, Halted) as reason:
            if self.replicas is None:  # several servers must save the same steps, and they stop at different ones
                self.saver.save(self._totals)
            self.recorder.drain()
            if isinstance(reason, Interrupted):
                raise Interrupted(f"interrupted after step {self._totals.done}. Add --resume to go on.") from None
            raise

    def _train(self) -> None:
        while not self._has_started or self._has_steps_left():
            try:
                if self._has_started:
                    self._step()
                else:
                    self._await_everyone()
            except Behind as others:
                self._catch_up(others)
            except Ahead as ahead:
                log.warning(f"this server goes back to step {ahead.step}, since too few have a later one.")
                self._starts = {step: start for step, start in self._starts.items() if step <= ahead.step}
                remove_later(self.start.folder / "checkpoint", ahead.step)  # their steps leave the metrics
                self._go_back(ahead.step)

    def _has_steps_left(self) -> bool:
        return self._totals.done < self.options.steps and not (self.best and self.best.is_out_of_patience)

    def _go_back(self, step: int) -> None:
        checkpoint = self._starts[step]
        if checkpoint is None and self._initial is not None:
            self.state.load_state_dict(self._initial)
        self.recorder.drain()
        self.saver.go_back_to(checkpoint)
        self._totals, self._has_started = Totals.at(checkpoint, self.options.rule_f, self.options.round_f), False
        if self.best is not None and checkpoint is not None:
            self.best.go_on_from(step, self.state.learner.snapshot, self.recorder.scores)
        self.callbacks.went_back(step)
        if self.replicas is not None:
            self.replicas.publish(self._progress_at_start(step))

    def _progress_at_start(self, step: int) -> Progress:
        earlier = tuple(sorted((start for start in self._starts if start < step), reverse=True))
        return Progress(step, earlier, is_settled=False, is_under_way=False)

    def _await_everyone(self) -> None:
        seconds = self._totals.seconds
        if self.replicas is not None:
            self.replicas.await_common_start()
        if self._has_steps_left():
            self.round.collector.await_workers(self._totals.done + 1)
        self._totals.set_clock(seconds)
        self._announce_start()

    def _announce_start(self) -> None:
        self._has_started = True
        self.callbacks.banned(sorted(self.roster.banned))
        self.callbacks.started(self._totals.done, self.options.steps, self.options.workers)

    def _step(self) -> None:
        self.stop.check()
        step = self._totals.done + 1
        record = self.round.play(step) | {"seconds": self._totals.seconds}
        self.worker_states.stop_restoring()
        if self.replicas is not None:
            record |= self.replicas.finish_step(record) | {"seconds": self._totals.seconds}
        self._totals.add(record)
        if self._is_due(SUSPICION_EVERY, step):
            self.callbacks.judged({"step": step, "suspicion": self.tallies.take_recent_suspicion()})
        self.callbacks.stepped(record, self.tallies.suspects())
        self._record(
            record, evaluate=self._is_due(self.options.eval_every, step) or self.callbacks.wants_evaluation(step)
        )

    def _catch_up(self, others: Behind) -> None:
        assert self.replicas is not None
        step, options = others.records[-1]["step"], self.options
        log.warning(
            f"server {self.replicas.rank} was at step {self._totals.done}, and takes the others' state of {step}."
        )
        self.state.load_state_dict(others.state)
        if others.are_under_way:
            self.replicas.publish(Progress(step))
            self.worker_states.stop_restoring()
        else:
            self.replicas.publish(self._progress_at_start(step)._replace(is_settled=True))
            self.worker_states.start_from(step, None)  # a worker acts only on what enough servers ask of it
        if not self._has_started:
            self._announce_start()
        unknown = {"loss": math.nan, "replies": 0, "f": options.rule_f, "drift": 0.0}
        *missed, last = (unknown | record for record in others.records)
        for record in (*missed, last):
            record["seconds"] = max(record.get("seconds", 0), self._totals.last_seconds)
            self._totals.add(record)
        self._totals.set_clock(max(last["seconds"], self._totals.seconds))
        self._report_lowered_f([*missed, last])
        for record in missed:
            self.recorder.record(record)
        self._record(last, evaluate=any(self._is_due(options.eval_every, record["step"]) for record in others.records))

    def _report_lowered_f(self, records: list[dict[str, Any]]) -> None:
        if lowered := [record for record in records if record["f"] < self.options.rule_f]:
            detail = f"the other servers ran {len(lowered)} of the steps that this one missed with a lower f"
            self.roster.events.record(lowered[0]["step"], None, "lowered_f", detail)

    def _record(self, record: Record, evaluate: bool) -> None:
        self.recorder.record(record, self.state.learner.snapshot() if evaluate else None)
        if evaluate and self.options.early_stop:
            self.recorder.drain()  # so that the step at which it stops does not depend on the evaluation's pace
        if self._is_due(self.options.checkpoint_every, record["step"]) or not self._has_steps_left():
            self.saver.save(self._totals)

    def _is_due(self, every: int, step: int) -> bool:
        return step == self.options.steps or every > 0 and step % every == 0

    def _finish(self, status: str) -> None:
        learner, done = self.state.learner, self._totals.done
        scores = self.recorder.scores(done, learner.snapshot)
        if status == "finished" and (unknown := [name for name, score in scores.items() if not math.isfinite(score)]):
            log.warning(f"the score {unknown[0]} is {scores[unknown[0]]}. Check the held-out samples and their labels.")
        facts = {"status": status, "steps": done, "accuracy": None, **scores, "initial": self._initial_scores}
        facts |= self._totals.facts() | self.notes(done)
        if self.best is not None:
            facts |= {"best": self.best.facts, "stopped_early": status == "finished" and done < self.options.steps}
        self.callbacks.finished(write_results(self.start.folder, learner.model, facts, self.tallies.summary()))
