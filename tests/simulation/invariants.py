"""What must hold after any schedule. The expected values come from what the simulation saw, not from the server."""

import json
import math
import os
import tempfile
from functools import cache, partial
from pathlib import Path

from quorumsgd.messages import EXPORT, Message
from tests.commands import events, metrics, summary
from tests.simulation.job import SimulatedJob, finished_folders
from tests.simulation.pooled_invariants import POOLED_INVARIANTS, outcome
from tests.simulation.schedule import PROVABLE, Schedule

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # checkpoints are forced to disk


def check(schedule, then=lambda job: None):
    """Play the schedule, and raise an AssertionError with its story if an invariant breaks or it hangs."""
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as out:
        job = SimulatedJob(schedule, Path(out))
        try:
            job.play()
            for invariant in INVARIANTS + _own_invariants(schedule):
                invariant(job)
            for invariant in POOLED_INVARIANTS if schedule.is_pooled else ():
                invariant(job, partial(clean_outcome, schedule.keys))
            return then(job)
        except Exception as error:
            raise AssertionError(f"{type(error).__name__}: {error}\n{story(job)}") from error


def _own_invariants(schedule):
    if schedule.is_voted:
        return an_overflow_leaves_nothing_behind, the_chosen_model_is_delivered_and_every_evaluation_has_a_vote
    return () if schedule.is_pooled else INVARIANTS_OF_RULES


def story(job):
    lines = [job.schedule.keys, *job.schedule.faults, *job.schedule.liars, *job.warnings]
    lines += [f"server {life.rank} ended: {life.ending}" for life in job.lives]
    return f"schedule {job.schedule.seed}, tolerable: {job.schedule.is_tolerable}\n" + "\n".join(map(str, lines))


def tolerable_faults_never_end_a_run(job):
    """And after any others, the run finishes once they are mended."""
    excused = job.schedule.faulty_servers if job.schedule.is_tolerable else set()
    assert set(range(job.config.servers)) - excused <= finished_folders(job).keys(), "a sound server did not finish"
    for life in job.lives:
        assert not (life.ending or "").startswith(f"server {life.rank} failed"), "a server met an error of its own"
        if job.schedule.is_tolerable and life.rank not in excused and not life.stop.requested:
            assert life.ending in ("finished", "killed"), "a sound server gave up"


def each_step_is_recorded_once(job):
    for folder in finished_folders(job).values():
        result, records = summary(folder), metrics(folder)
        last = result["steps"] if job.config.early_stop else job.config.steps
        assert (result["status"], result["steps"]) == ("finished", last)
        assert [record["step"] for record in records] == list(range(1, last + 1)), "steps are not each once"
        assert records[-1]["test_loss"] == result["test_loss"] is not None, "the last step has no score"
        assert (folder / f"checkpoint/step-{last:08d}").is_dir(), "the last step has no checkpoint"


def sound_servers_stop_together_and_for_a_reason(job):
    sound = [folder for rank, folder in finished_folders(job).items() if rank not in job.schedule.faulty_servers]
    assert len({summary(folder)["steps"] for folder in sound}) == 1, "the servers have stopped at different steps"
    if summary(sound[0])["steps"] < job.config.steps:
        assert any(_is_out_of_patience(job.config, metrics(folder)) for folder in sound), "it stopped for no reason"


def _is_out_of_patience(config, records):
    name, sign = config.keep_best, -1 if config.keep_best == "test_loss" else 1
    scores = [sign * each[name] for each in records if each["step"] % config.eval_every == 0 and name in each]
    return scores.index(max(scores)) < len(scores) - config.early_stop


def a_resume_starts_from_a_complete_checkpoint(job):
    """If there is one. Up to f workers' states may be lacking, since a faulty worker can withhold its own."""
    for chosen, lacking in job.resumes:
        if any(not ranks for ranks in lacking.values()):
            assert len(lacking[chosen]) <= job.config.f, f"resumed from step {chosen}, of {lacking}"


def a_signal_saves_the_step(job):
    for step, newest_checkpoint in job.signalled_at if job.schedule.is_tolerable else ():
        assert step == newest_checkpoint, f"stopped after step {step}, and the checkpoint is of {newest_checkpoint}"


def f_is_never_lowered_unseen(job):
    config, provers = job.config, {fault.target for fault in job.schedule.faults if fault.kind in PROVABLE}
    provers = {name for name in provers if name.startswith("worker")}
    for f, ranks in job.rule_calls.values():
        owed = min(config.f - len(provers), (len(ranks) - 1) // 2)  # the rule needs 2f + 1 rows
        assert f >= max(config.min_f - len(provers), owed), f"the rule ran with f={f} on the rows of {ranks}"
    for rank, folder in finished_folders(job).items():
        records = metrics(folder)
        for record in (each for each in records if not each.get("caught_up")):
            used = [
                f for (server, step, _), (f, _) in job.rule_calls.items() if (server, step) == (rank, record["step"])
            ]
            assert record["f"] == min(used), f"step {record['step']} ran with f={min(used)}"
        lowered = [record["f"] for record in records if record["f"] < config.f]
        assert (summary(folder)["lowest_f"], summary(folder)["steps_below_f"]) == (
            min(lowered, default=config.f),
            len(lowered),
        )
        assert not lowered or events(folder, "lowered_f"), "f was lowered without an event"


def only_liars_are_banned_and_they_stay_out(job):
    liars = {int(fault.target.partition("-")[2]) for fault in job.schedule.faults if _is_false_row(fault)}
    for server in range(job.config.servers):
        assert job.banned_by(server) <= liars | set(range(job.config.attackers)), "an honest worker is banned"
    for server, folder in finished_folders(job).items():
        bans = {worker["rank"]: worker["banned"] for worker in summary(folder)["workers"] if worker["banned"]}
        assert bans.keys() == job.banned_by(server), "the summary has lost a ban"
        for (caller, step, segment), (_, ranks) in job.rule_calls.items():
            is_out = [
                rank for rank in ranks if caller == server and step >= bans.get(rank, math.inf) + (segment != "rule")
            ]
            assert not is_out, f"the rule got a row of the banned {is_out} at step {step}"


def _is_false_row(fault):
    return fault.target.startswith("worker") and fault.kind == "reversed"


def an_overflow_leaves_nothing_behind(job):
    liars = {fault.target for fault in job.schedule.faults if fault.kind == "nan"}
    for rank, worker in job.workers.items():
        state = worker.handle(0, Message(EXPORT, job.config.steps)).tensors
        assert f"worker-{rank}" in liars or all(x.isfinite().all() for x in state.values()), (
            f"worker {rank} keeps a NaN"
        )


def both_ends_keep_the_same_estimates(job):
    """Unless the worker has sent another code than it has noted."""
    liars = {fault.target for fault in job.schedule.faults if _is_false_row(fault)}
    differing = [(rank, step) for rank, step in job.disagreements if f"worker-{rank}" not in liars]
    assert not differing, f"the estimates differ for these workers and steps: {differing}"


def without_faulty_workers_the_model_is_the_undisturbed_one(job):
    """With f = 0 every step has all rows. Only a worker that has lost its state may differ, and the log says so."""
    if job.config.f == 0 and job.config.servers == 1 and not any("afresh" in warning for warning in job.warnings):
        result, _ = undisturbed(json.dumps(job.schedule.keys))
        assert summary(job.out)["model_sha256"] == result["model_sha256"], "another model, unseen"


def the_chosen_model_is_delivered_and_every_evaluation_has_a_vote(job):
    result = summary(job.out)
    assert (job.out / "model.safetensors").read_bytes() == (job.out / f"{result['chosen']}.safetensors").read_bytes()
    assert result["chosen"] == "guarded" or (result["gained_by"] and not result["vetoed_by"])
    due = range(job.config.eval_every, result["plain_ended_at"] or job.config.steps + 1, job.config.eval_every)
    assert [record["step"] for record in metrics(job.out) if "vetoes" in record] == list(due)


def clean_outcome(keys):
    beside_the_model = ("audit", "attack", "grace", "servers", "f_servers", "agree_every", "server_attack")
    clean = {name: value for name, value in keys.items() if name not in beside_the_model}
    return undisturbed(json.dumps(clean | {"f": 0, "checkpoint_every": 0}, sort_keys=True))


@cache
def undisturbed(keys):
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as out:
        return outcome(SimulatedJob(Schedule(json.loads(keys)), Path(out)).play().out)


INVARIANTS = (
    tolerable_faults_never_end_a_run,
    each_step_is_recorded_once,
    sound_servers_stop_together_and_for_a_reason,
    a_signal_saves_the_step,
    both_ends_keep_the_same_estimates,
)
INVARIANTS_OF_RULES = (
    a_resume_starts_from_a_complete_checkpoint,
    f_is_never_lowered_unseen,
    only_liars_are_banned_and_they_stay_out,
    an_overflow_leaves_nothing_behind,
    without_faulty_workers_the_model_is_the_undisturbed_one,
)
