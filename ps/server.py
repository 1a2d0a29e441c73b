"""A server's whole run: start or resume, make the steps, save, and finish."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from quorumsgd.compute.ballots import LOSS
from quorumsgd.errors import Diverged, Halted, Interrupted
from quorumsgd.messages import Tensors
from quorumsgd.ps.divergence import DivergenceCheck
from quorumsgd.ps.replicas.agreement import Ahead, Behind, Replicas
from quorumsgd.ps.rollback import UndoPoints
from quorumsgd.ps.roster import Undo
from quorumsgd.ps.round import Round
from quorumsgd.ps.saving import Saver
from quorumsgd.ps.shards.orders import ShardLost
from quorumsgd.ps.totals import Totals
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.checkpoint import FORMAT, Checkpoint, remove_later, sound_checkpoints
from quorumsgd.record.evaluation import Recorder
from quorumsgd.record.resume import Start, usable_checkpoints
from quorumsgd.record.summary import write_results
from quorumsgd.transport.base import StopRequest

log = logging.getLogger("quorumsgd")

SUSPICION_EVERY = 10  # steps in a line of suspicion.jsonl
MOST_LOSSES = 10  # of a shard at one step, after which it is pointless to go back and try again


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
    undo_points: UndoPoints | None
    stop: StopRequest
    notes: Callable[[int], dict[str, Any]]  # what the summary says besides the scores, after so many steps

    def __post_init__(self) -> None:
        self.best, self.worker_states = self.saver.best, self.saver.worker_states
        self.roster, self.tallies, self.panel = self.saver.roster, self.saver.tallies, self.saver.panel
        self._totals = Totals(self.options.rule_f, self.options.round_f)
        self._has_started = False
        self._losses: Counter[int] = Counter()  # of a shard, by step
        self._initial_scores: dict[str, float] = {}
        self._starts: dict[int, Checkpoint | None] = {each.step: each for each in self.start.checkpoints}
        self._initial: Tensors | None = None
        # Other servers can take this one back to step 0 only until its second checkpoint, so that no liar undoes more.
        if self.replicas is not None and self.start.step <= self.options.checkpoint_every:
            self._initial = self.replicas.state.state_dict()
        if self._initial is not None or not self._starts:
            self._starts.setdefault(0, None)

    def run(self) -> None:
        self._initial_scores = self.recorder.scores(0, self.round.whole_learner().snapshot)
        self.divergence.at_start()
        try:
            self._train()
            self._have_last_model_scored()
            self.divergence.at_end(self._totals.done)
            at_sites = self.panel.initial, self.panel.scores(self._totals.done)
            self.divergence.check_growth(*(scores.get(LOSS, math.nan) for scores in at_sites))
            self._finish("finished")
        except Diverged as evidence:
            log.warning(f"the model diverged at step {self._totals.done}, so the run ends here: {evidence}.")
            self._finish("diverged")
        except (Interrupted, Halted) as reason:
            if self.replicas is None:  # several servers must save the same steps, and they stop at different ones
                self._save_at_a_stop()
            self.recorder.drain()
            if isinstance(reason, Interrupted):
                raise Interrupted(f"interrupted after step {self._totals.done}. Add --resume to go on.") from None
            raise

    def _train(self) -> None:
        action: Callable[[], None] = partial(self._begin, max(self._starts))
        while True:
            try:
                action()
                if not self._has_steps_left():
                    return
                action = self._step
            except Behind as others:
                action = partial(self._catch_up, others.records, others.are_under_way)
            except Ahead as ahead:
                action = partial(self._begin_earlier, ahead.step)
            except Undo as undo:
                action = partial(self._undo, undo, self._totals.done)
            except ShardLost as loss:
                action = partial(self._begin, self._step_to_recover_from(loss))

    def _step_to_recover_from(self, loss: ShardLost) -> int:
        done = self._totals.done
        self._losses[done] += 1
        if self._losses[done] > MOST_LOSSES:
            raise loss
        self.stop.check()
        self.recorder.drain()
        saved = usable_checkpoints({0: sound_checkpoints(self.start.folder / "checkpoint")}, copies=1, faulty=0)[0]
        if saved and saved[0].format == FORMAT:  # or else it is the one of an earlier release that the run began with
            self._starts = {saved[0].step: saved[0]}
        step = max(self._starts)
        self.roster.events.record(done + 1, None, "shard_lost", loss.what_happened)
        log.warning(f"{loss.what_happened}. Once it is back, the run goes on after step {step}.")
        return step

    def _save_at_a_stop(self) -> None:
        try:
            self.saver.save(self._totals)
        except ShardLost as loss:
            log.warning(f"step {self._totals.done} is not saved, since {loss.what_happened}.")

    def _has_steps_left(self) -> bool:
        has_stopped_early = self.best is not None and self.best.has_stopped
        return self._totals.done < self.options.steps and not has_stopped_early

    def _begin(self, step: int) -> None:
        self._go_back(self._starts[step])
        self.callbacks.went_back(step)
        self._finish_undoing()
        seconds = self._totals.seconds
        if self.replicas is not None:
            self.replicas.start_at(step, list(self._starts))
            self.replicas.await_common_start(has_ended=not self._has_steps_left())
        self._finish_scoring()
        if self._has_steps_left():
            self._decide_on_early_stop()  # a resume may have changed early_stop or steps
        if self._has_steps_left():
            self.round.collector.await_workers(step + 1)
        if not step:
            self.panel.consult(0)
        self._totals.set_clock(seconds)
        if not self._has_started:
            self._announce_start()

    def _begin_earlier(self, step: int) -> None:
        log.warning(f"this server goes back to step {step}, since too few have a later one.")
        self._starts = {earlier: start for earlier, start in self._starts.items() if earlier <= step}
        remove_later(self.start.folder / "checkpoint", step)  # their steps leave the metrics
        self._begin(step)

    def _finish_scoring(self) -> None:
        """The run may have stopped between a step and the sites' scores of it."""
        record = self._totals.unscored
        if record is not None:
            self.round.collector.await_workers(record["step"])
            self.callbacks.went_back(record["step"] - 1)
            self._announce_start()
            self._record(record, evaluate=True)
            self.saver.save(self._totals, again=True)

    def _have_last_model_scored(self) -> None:
        """A resume may have lowered `steps` to a step that was not evaluated."""
        if not self.panel.has_seen(self._totals.done):
            self.round.collector.await_workers(self._totals.done)
            self.panel.consult(self._totals.done)

    def _finish_undoing(self) -> None:
        """A crash may have come between a ban and its rollback."""
        if self.undo_points is None:
            return
        self.undo_points.begin_at(self._totals)
        banned, totals = self.roster.banned, self._totals
        totals.undone_workers = [rank for rank in totals.undone_workers if rank in banned]  # a ban may be lifted
        for rank, ban in sorted(banned.items(), key=lambda item: item[1].back_to or 0):
            if ban.back_to is not None and rank not in self._totals.undone_workers:
                self._undo(Undo(ban.back_to), ban.step - 1)

    def _undo(self, undo: Undo, reached: int) -> None:
        """The checkpoint at its end takes the place of the later ones, and so makes the rollback final."""
        assert self.undo_points is not None
        before = self._totals
        # Even if no whole step is lost, since the round that was under way has left its drafts in every part.
        self._go_back(self.undo_points.latest(min(undo.back_to, before.done)))
        totals = self._totals
        totals.set_clock(before.seconds)
        totals.undone_steps = before.undone_steps + max(0, reached - totals.done)
        totals.undone_workers = sorted(self.roster.banned)
        if reached > totals.done:
            self.roster.events.undone(totals.done, reached)
        self.undo_points.begin_at(totals)
        self.saver.save(totals, again=True)
        self.recorder.drain()
        self.callbacks.went_back(totals.done)  # only now, or a crash would leave a checkpoint beyond the metrics
        if undo.halt is not None:
            raise undo.halt

    def _go_back(self, checkpoint: Checkpoint | None) -> None:
        step = checkpoint.step if checkpoint else 0
        if checkpoint is None and self._initial is not None and self.replicas is not None:
            self.replicas.state.load_state_dict(self._initial)
        if step or self._totals.done:  # or else the initial scores still hold
            self.recorder.go_back()
        self.saver.go_back_to(checkpoint)
        self._totals, self._has_started = Totals.at(checkpoint, self.options.rule_f, self.options.round_f), False
        if self.best is not None and checkpoint is not None:
            self.best.go_on_from(step, self.panel.snapshot, self.recorder.scores)

    def _announce_start(self) -> None:
        self._has_started = True
        self.callbacks.banned(sorted(self.roster.banned))
        self.callbacks.started(self._totals.done, self.options.steps, self.options.workers)

    def _step(self) -> None:
        self.stop.check()
        step = self._totals.done + 1
        early_stop = self.best.earliest_stop(step - 1) if self.best is not None else None
        self.saver.verifier.may_end_at(min(self.options.steps, early_stop or self.options.steps))
        record = self.round.play(step) | {"seconds": self._totals.seconds}
        if self.worker_states is not None:
            self.worker_states.stop_restoring()
        if self.replicas is not None:
            record |= self.replicas.finish_step(record) | {"seconds": self._totals.seconds}
        self._totals.add(record)
        if self._is_due(SUSPICION_EVERY, step):
            self.callbacks.judged({"step": step, **self.tallies.take_recent()})
        self.callbacks.stepped(record, self.tallies.suspects())
        is_evaluation_due = self._is_due(self.options.eval_every, step)
        self._record(record, evaluate=is_evaluation_due or self.callbacks.wants_evaluation(step))
        if is_evaluation_due:
            self._decide_on_early_stop()
        self._save_if_due()

    def _catch_up(self, told: Sequence[Record], are_under_way: bool) -> None:
        """Account for the steps that the other servers have made without this one, which has their state now."""
        assert self.replicas is not None
        if self.worker_states is not None and are_under_way:
            self.worker_states.stop_restoring()
        elif self.worker_states is not None:
            self.worker_states.start_from(told[-1]["step"], None)  # a worker acts only on what enough servers ask
        if not self._has_started:
            self._announce_start()
        unknown = {"loss": math.nan, "replies": 0, "f": self.options.rule_f, "drift": 0.0}
        records = [{**unknown, **record} for record in told]
        for record in records:
            record["seconds"] = max(record.get("seconds", 0), self._totals.last_seconds)
            self._totals.add(record)
        *missed, last = records
        self._totals.set_clock(max(last["seconds"], self._totals.seconds))
        self._report_lowered_f(records)
        for record in missed:
            self.recorder.record(record)
        if self.best is not None:
            self.recorder.drain()
            self.best.catch_up(missed, self.replicas.fetch_best, self.recorder.scores)
        self._record(last, evaluate=any(self._is_due(self.options.eval_every, record["step"]) for record in records))
        self._decide_on_early_stop()
        self._save_if_due()

    def _report_lowered_f(self, records: Sequence[Record]) -> None:
        lowered = [record for record in records if record["f"] < self.options.rule_f]
        if lowered:
            detail = f"the other servers ran {len(lowered)} of the steps that this one missed with a lower f"
            self.roster.events.record(lowered[0]["step"], None, "lowered_f", detail)

    def _record(self, record: Record, evaluate: bool) -> None:
        if not evaluate:
            self.recorder.record(record)
            return
        step, self._totals.unscored = record["step"], record
        self.panel.consult(step)
        self._totals.unscored = None
        self.recorder.record({**record, **self.panel.scores(step), **self.panel.counts()}, self.panel.snapshot())

    def _decide_on_early_stop(self) -> None:
        if self.best is None or not self.options.early_stop or self._totals.done in (0, self.options.steps):
            return
        self.recorder.drain()  # so that the step at which it stops does not depend on the evaluation's pace
        if self.best.is_out_of_patience:
            self.round.collector.finish_audits(self._totals.done + 1)
        if self.replicas is None:
            self.best.has_stopped = self.best.is_out_of_patience
        else:
            self.best.has_stopped = self.replicas.agree_to_stop(self.best.is_out_of_patience)

    def _save_if_due(self) -> None:
        if self._is_due(self.options.checkpoint_every, self._totals.done) or not self._has_steps_left():
            self.saver.save(self._totals)
        if self.undo_points is not None and self._has_steps_left():
            self.undo_points.add_if_due(self._totals)

    def _is_due(self, every: int, step: int) -> bool:
        return step == self.options.steps or (every > 0 and step % every == 0)

    def _finish(self, status: str) -> None:
        learner, done = self.panel.chosen, self._totals.done
        scores = self.panel.scores(done) | self.recorder.scores(done, learner.snapshot)
        unknown = [name for name, score in scores.items() if not math.isfinite(score)]
        if status == "finished" and unknown:
            log.warning(f"the score {unknown[0]} is {scores[unknown[0]]}. Check the held-out samples and their labels.")
        facts: dict[str, Any] = {"status": status, "steps": done, "accuracy": None, **scores}
        facts |= {"initial": self.panel.initial | self._initial_scores, **self.panel.finish()}
        facts |= self._totals.facts() | {"audits": self.saver.verifier.audits} | self.notes(done)
        if self.best is not None:
            facts |= {"best": self.best.facts, "stopped_early": status == "finished" and done < self.options.steps}
        workers = [each | self.panel.facts_of(each["rank"]) for each in self.tallies.summary()]
        self.callbacks.finished(write_results(self.start.folder, learner.model, facts, workers))
        if self.undo_points is not None and status == "finished" and done == self.options.steps:
            self.undo_points.remove()
        self.saver.tidy()
