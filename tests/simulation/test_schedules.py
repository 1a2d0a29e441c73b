"""100 schedules, some that tell one story each, and the proof that the invariants can fail."""

import math
from dataclasses import replace

import pytest

from quorumsgd.link.ef21 import ROW_VERSION, Ef21Service
from quorumsgd.ps import saving
from quorumsgd.ps.events import EventLog
from quorumsgd.record.checkpoint import Checkpoint
from quorumsgd.transport import caller
from quorumsgd.worker import worker
from tests.commands import events, metrics, summary
from tests.simulation.invariants import check, story
from tests.simulation.schedule import Fault, Schedule, draw, draw_with_rule

SEEDS = range(200)  # among which a fault that is put back must show
FOUR = {"workers": 3, "f": 1, "min_f": 0, "servers": 4, "f_servers": 1}


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_no_schedule_breaks_an_invariant(first):
    for seed in range(first, first + 20):
        check(draw(seed))


@pytest.mark.parametrize("seed", [261, 750, 781, 1535, 2403])
def test_schedules_in_which_servers_resume_out_of_step(seed):
    check(draw_with_rule(seed))


@pytest.mark.parametrize("seed", [1224, 2381])
def test_schedules_in_which_a_worker_restarts_between_the_two_questions_of_step_1(seed):
    assert "starts afresh at step 1" in check(draw_with_rule(seed), story)


def test_a_schedule_in_which_one_auditing_server_sets_out_before_the_others_have_seen_it():
    assert check(draw_with_rule(7855), story).count("ended: finished") == 3


def test_a_restore_that_failed_is_not_made_up_for_between_the_two_questions_of_a_step():
    assert "afresh" not in check(draw_with_rule(7202), story)


def test_a_seed_decides_all_that_happens():
    def outcome(job):
        return job.scheduler.time, job.rule_calls, story(job).replace(str(job.out), "")

    several_servers = next(schedule for schedule in map(draw, SEEDS) if "servers" in schedule.keys)
    assert check(several_servers, outcome) == check(several_servers, outcome)


def has(*kinds):
    return lambda schedule: any(fault.kind in kinds for fault in schedule.faults)


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "could_show_it", "message"),
    [
        (worker, "all_finite", lambda row: True, has("nan batch"), "keeps a NaN"),
        (Checkpoint, "is_complete", True, lambda schedule: not schedule.is_tolerable, "resumed from step"),
        (EventLog, "record", lambda *_: None, has("crash"), "lowered without an event"),
        (caller, "DEADLINES_BEFORE_REDIAL", math.inf, has("dropped connection"), "did not finish"),
        (
            saving.Saver,
            "_signal_ended_them",
            lambda self, lacking: self.stop.requested and lacking,
            has("signal"),
            "stopped after",
        ),
    ],
    ids=["a NaN stays", "an incomplete checkpoint wins", "f falls unseen", "no redial", "a signal saves nothing"],
)
def test_putting_a_fault_back_breaks_an_invariant(monkeypatch, owner, name, faulty, could_show_it, message):
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match=message):
        for schedule in filter(could_show_it, map(draw_with_rule, SEEDS)):
            check(schedule)


def test_a_worker_that_takes_each_of_its_replies_for_counted_breaks_an_invariant(monkeypatch):
    def trusting(self, mirror, request):
        values = request.values | ({ROW_VERSION: mirror.offered[0]} if mirror.offered else {})
        follow(self, mirror, replace(request, values=values))

    late = Schedule({"workers": 4, "f": 1, "compress": "int4"}, [Fault("delay", "worker-1", 3, seconds=1.1, steps=1)])
    check(late)
    follow = Ef21Service._follow_row
    monkeypatch.setattr(Ef21Service, "_follow_row", trusting)
    with pytest.raises(AssertionError, match="the estimates differ"):
        check(late)


@pytest.mark.parametrize("seed", [3374, 9649], ids=["back to the checkpoint of step 0", "a long step under a vote"])
def test_a_schedule_that_once_failed_holds(seed):
    assert check(draw_with_rule(seed), lambda job: job.endings()[0]) == "finished"


def played(keys, *faults):
    """Return the virtual seconds that the job took, and its server 0's metrics, events and summary."""

    def results(job):
        kinds = {kind: events(job.out, kind) for kind in ("joined", "lost", "late", "slow", "lowered_f")}
        return job.scheduler.time, metrics(job.out), kinds, summary(job.out)

    return check(Schedule(keys, list(faults)), results)


@pytest.mark.parametrize(("kind", "deadlines"), [("crash", 0), ("freeze", 1), ("partition", 1)])
def test_a_crash_costs_no_deadline_and_silence_costs_one(kind, deadlines):
    job = {"workers": 4, "f": 1, "deadline": 10, "patience": 100, "checkpoint_every": 2}
    (quiet, *_), (seconds, records, kinds, _) = played(job), played(job, Fault(kind, "worker-2", step=3))
    assert round((seconds - quiet) / 10) == deadlines == len(kinds["late"])
    assert [record["replies"] for record in records] == [4, 4, 3, 3, 3, 3, 3, 3]


def test_a_dropped_connection_is_dialled_again_after_three_deadlines():
    (quiet, *_), job = played({"workers": 2, "f": 0}), {"workers": 2, "f": 0}
    seconds, _, kinds, _ = played(job, Fault("dropped connection", "worker-1", step=3))
    assert 3 < seconds - quiet < 4.5 and [event["worker"] for event in kinds["joined"]].count(1) == 2


def test_a_slow_worker_is_named_and_with_grace_does_not_set_the_pace():
    job, slow = {"workers": 4, "f": 1, "steps": 20}, Fault("delay", "worker-0", seconds=0.8, op="training")
    (quiet, _, calm, _), (held_up, _, kinds, result), (with_grace, _, cut, _) = (
        played(job),
        played(job, slow),
        played(job | {"grace": 1.5}, slow),
    )
    assert not calm["slow"] and [(event["worker"], event["step"]) for event in kinds["slow"]] == [(0, 3)]
    assert (
        held_up > quiet + 20 * 0.75 and with_grace < 1.3 * quiet and [event["worker"] for event in cut["slow"]] == [0]
    )
    assert [worker["seconds"] for worker in result["workers"]] == pytest.approx([0.91, 0.11, 0.11, 0.11], abs=0.02)


def test_the_round_waits_for_a_worker_that_it_does_without_under_a_lower_min_f():
    away = Fault("freeze", "worker-1", step=3, seconds=2.5)
    _, _, kinds, lowered = played({"workers": 3, "f": 1, "min_f": 0}, away)
    assert (lowered["lowest_f"], lowered["steps_below_f"], len(kinds["lowered_f"])) == (0, 6, 1)
    _, records, _, kept = played({"workers": 3, "f": 1}, away)
    assert (kept["lowest_f"], kept["steps_below_f"]) == (1, 0) and {record["replies"] for record in records} == {3}


def test_a_signal_while_the_round_waits_for_a_frozen_worker_resumes_to_the_undisturbed_model():
    job, faults = {"workers": 3, "f": 1, "min_f": 1, "checkpoint_every": 2}, [Fault("freeze", "worker-1", 4, seconds=6)]
    stopped = played(job, *faults, Fault("signal", step=4, after=1.5))
    assert stopped[3]["model_sha256"] == played(job)[3]["model_sha256"]


@pytest.mark.parametrize("keys", [{}, {"agree_every": 10}, {"agree_every": 1000}, {"servers": 3}])
def test_a_restarted_server_makes_its_own_steps_again_even_if_a_state_takes_longer_than_a_step(keys):
    restart = Fault("crash", "server-0", step=7, seconds=1.5)
    slow_states = [Fault("delay", f"server-{rank}", seconds=0.3, op="state") for rank in (1, 2, 3)]
    _, records, _, result = played(FOUR | {"steps": 60, "checkpoint_every": 5} | keys, restart, *slow_states)
    caught_up = [record["step"] for record in records if record.get("caught_up")]
    assert caught_up[0] == 6 and caught_up[-1] < 40
    assert result["model_sha256"] == played(FOUR | {"steps": 60} | keys)[3]["model_sha256"]


@pytest.mark.parametrize("seconds", [0.45, 0.85, 1.5])
@pytest.mark.parametrize("agree_every", [1, 10])
def test_a_worker_that_delays_only_server_0_does_not_cost_it_its_results(seconds, agree_every):
    job = FOUR | {"workers": 4, "steps": 40, "agree_every": agree_every}
    _, records, _, _ = played(job, Fault("delay", "worker-0", seconds=seconds, server=0))
    assert len(records) == 40 and all(record["loss"] > 0 for record in records)
