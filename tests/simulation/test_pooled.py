"""Stories of pooled shards and of the verified mean, and the proof that their invariants can fail.

The deadline is 1 second and the patience 15. Undo points are 2 steps apart, and the last 2 steps are checked whole.
"""

import re
import shutil

import pytest

from quorumsgd.link.ef21 import Ef21Link
from quorumsgd.ps.events import EventLog
from quorumsgd.ps.verify import ledger, spot_checks
from quorumsgd.record import bans
from quorumsgd.record.bans import Ban
from tests.commands import events, summary
from tests.simulation.invariants import check, clean_outcome, story
from tests.simulation.job import SimulatedJob
from tests.simulation.schedule import Fault, Liar, Schedule, draw, draw_pooled

POOL = {"rule": "auto", "steps": 10, "workers": 3, "f": 0, "checkpoint_every": 3}
VERIFIED = POOL | {"f": 2, "audit": {"by": "server"}}
BY_PEERS = VERIFIED | {"audit": {"by": "peers"}}


@pytest.fixture
def drawn(monkeypatch):
    """Audits draw all the results of these steps, or of these (step, op), and no other."""
    moments, verdicts = [], spot_checks.SpotChecks.verdicts

    def with_fixed_draws(self, step, answered, claims):
        is_drawn = step in moments or any((step, task.op) in moments for task in claims.tasks.values())
        monkeypatch.setattr(spot_checks, "chance_of_audit", lambda *_: float(is_drawn))
        return verdicts(self, step, answered, claims)

    monkeypatch.setattr(spot_checks.SpotChecks, "verdicts", with_fixed_draws)
    return moments


def ends_clean(keys, faults=(), liars=(), **how):
    def results(job):
        result = summary(job.out)
        assert result["model_sha256"] == clean_outcome(keys)[0]["model_sha256"], story(job)
        undone = [event["detail"].partition(" may")[0] for event in events(job.out, "undone")]
        endings = [life.ending for life in job.lives]
        return result | {"undone": undone, "endings": endings, "time": job.scheduler.time, "banned": job.banned_by(0)}

    return check(Schedule(keys, list(faults), liars=list(liars), **how), results)


def test_the_run_goes_back_to_before_the_liars_last_pass(drawn):
    drawn += [5, 8]
    result = ends_clean(VERIFIED, liars=[Liar(0, -1, step=6)])
    assert (result["undone"], result["undone_steps"], result["banned"]) == (["steps 5 to 7"], 3, {0})


def test_a_verdict_that_comes_rounds_later_undoes_the_steps_since(drawn):
    """Step 4 draws the shards of two workers, which is too few audits for the rounds to wait."""
    drawn += [4]
    keys = VERIFIED | {"workers": 4, "f": 3, "method": {"name": "local_sgd", "local_steps": 1, "fraction": 0.5}}
    liars = [Liar(rank, -1, step=4) for rank in range(3)]
    first, *_ = ends_clean(keys, liars=liars, audit_seconds=0.1)["undone"]
    assert int(first.split()[-1]) > 4


def test_a_liar_who_begins_between_the_two_questions_of_a_step_keeps_nothing_of_it(drawn):
    drawn += [(4, "ascent")]
    liar = Liar(0, -1, step=4, after=0.1)
    assert ends_clean(VERIFIED | {"method": "sam"}, liars=[liar])["undone"] == ["steps 4 to 8"]


def test_a_step_that_is_given_up_at_its_second_question_leaves_nothing_in_the_link(drawn):
    drawn += [1, 2, (3, "descent")]
    result = ends_clean(VERIFIED | {"method": "sam", "compress": "int8"}, liars=[Liar(0, -1, step=3)])
    assert (result["undone_steps"], result["banned"]) == (0, {0})


@pytest.mark.parametrize("seed", range(3))
def test_colluders_cannot_vouch_for_each_other_in_the_last_step(seed):
    liars = [Liar(0, -1, step=10), Liar(1, 1, as_witness="covering"), Liar(2, 1, as_witness="covering")]
    assert 0 in ends_clean(BY_PEERS | {"workers": 4, "f": 3}, liars=liars, seed=seed)["banned"]


def test_a_peer_that_answers_audits_with_nan_proves_nothing():
    assert not ends_clean(BY_PEERS, liars=[Liar(0, 1, as_witness="nan")])["banned"]


def test_a_run_does_not_stop_early_with_a_liar_that_no_audit_has_drawn(drawn):
    keys = VERIFIED | {"data": {"test_sign": -1}, "eval_every": 2, "keep_best": "test_loss", "early_stop": 2}
    result = ends_clean(keys, liars=[Liar(0, 0.5, step=2)])
    assert (result["steps"], result["banned"]) == (6, {0})


@pytest.mark.parametrize("changes", range(10))
def test_a_kill_before_any_change_to_a_file_only_delays_a_second_rollback_to_the_same_step(drawn, changes):
    """The second saves the checkpoint of step 6 anew, and it must be there at every moment."""
    drawn += [7]
    keys = VERIFIED | {"optimizer": {"name": "adam", "lr": 0.01}}
    liars = [Liar(0, -1, step=8), Liar(1, -1, step=9, after=0.5)]
    result = ends_clean(keys, [Fault("servers killed", bans=2, changes=changes)], liars)
    assert (result["endings"], result["banned"]) == (["killed", "finished"], {0, 1})
    assert (set(result["undone"]), result["undone_steps"]) == ({"steps 7 to 8"}, 4)


@pytest.mark.parametrize("seed", range(2))
def test_a_power_cut_does_not_cost_the_way_back_to_the_start(drawn, seed):
    result = ends_clean(VERIFIED, [Fault("power cut", step=5)], [Liar(0, -1, step=2)], seed=seed)
    assert result["undone"] == ["steps 1 to 8"]


def test_a_run_whose_undo_points_were_deleted_says_what_it_cannot_undo(drawn, monkeypatch):
    def deleting(job):
        if (job.out / "undo").exists():
            shutil.rmtree(job.out / "undo")
        start_all(job)

    start_all = SimulatedJob._start_all
    monkeypatch.setattr(SimulatedJob, "_start_all", deleting)
    with pytest.raises(AssertionError, match=r"(?s)lies of worker 0 at steps \[2, 3\] stay.*until step 3 stays"):
        ends_clean(VERIFIED, [Fault("servers killed", step=5)], [Liar(0, -1, step=2)])


def test_a_worker_that_dies_late_in_a_long_step_does_not_use_up_the_patience():
    faults = [Fault("long step", f"worker-{rank}", step=2, steps=1, seconds=20) for rank in range(3)]
    faults += [Fault("crash", "worker-0", step=2), Fault("crash", "worker-1", step=2, after=38)]
    assert ends_clean(POOL | {"steps": 3}, faults)["endings"] == ["finished"]


def test_two_workers_who_are_late_in_turn_do_not_keep_a_shard_from_one_that_has_failed_once():
    faults = [Fault("delay", f"worker-{rank}", step=2, seconds=1.2) for rank in (0, 1)]
    faults += [Fault("crash", "worker-2", step=2, seconds=1.5)]
    assert ends_clean(POOL | {"steps": 3}, faults)["endings"] == ["finished"]


def test_a_majority_that_says_for_ever_that_it_is_computing_costs_a_few_seconds():
    faults = [Fault("long step", f"worker-{rank}", step=2) for rank in range(4)]
    assert ends_clean(POOL | {"workers": 5, "steps": 3}, faults)["time"] < 6


def test_a_nan_that_comes_at_once_does_not_hurry_the_workers_who_need_long():
    faults = [Fault("long step", f"worker-{rank}", seconds=5) for rank in (1, 2)] + [Fault("nan", "worker-0")]
    assert " is late" not in check(Schedule(POOL | {"steps": 2}, faults), story)


def test_a_batch_is_not_blamed_for_one_workers_nan_while_another_is_only_late():
    faults = [Fault("nan", "worker-0", step=2), Fault("freeze", "worker-1", step=2, seconds=2)]
    assert ends_clean(POOL | {"workers": 2, "steps": 3}, faults)["endings"] == ["finished"]


def test_a_worker_that_falls_silent_in_an_audit_is_logged_as_late(drawn):
    def late(job):
        return [event["worker"] for event in events(job.out, "late")]

    freeze = Fault("freeze", "worker-1", step=1, after=0.16)
    assert check(Schedule(BY_PEERS | {"workers": 2, "f": 1, "steps": 2}, [freeze]), late) == [1]


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "message"),
    [
        (ledger.Ledger, "last_sound_step", lambda self, _, caught_at, *__: caught_at - 3, "lies of worker . at steps"),
        (bans, "Ban", lambda step, back_to: Ban(step), "stay"),
        (Ef21Link, "load_state_dict", lambda self, state: None, "another model|estimates differ"),
        (EventLog, "undone", lambda *_: None, "the events say"),
    ],
    ids=["a short rollback", "a crash ends a rollback", "the estimates stay", "a silent rollback"],
)
def test_putting_a_fault_in_breaks_an_invariant(monkeypatch, owner, name, faulty, message):
    monkeypatch.setattr(owner, name, faulty)
    seeds = range(360, 560) if name == "Ban" else range(200)  # few schedules crash within a rollback
    schedules = (each for each in map(draw_pooled, seeds) if each.liars and "servers" not in each.keys)
    assert any(re.search(message, broken_by(each)) for each in schedules if could_show(name, each))


def broken_by(schedule):
    """The first invariant that fails, without the run's story."""
    try:
        check(schedule)
    except AssertionError as error:
        return str(error).partition("\nschedule ")[0]
    return ""


def could_show(name, schedule):
    if name == "Ban":
        return any(fault.bans and fault.changes < 5 for fault in schedule.faults)
    return name != "load_state_dict" or "compress" in schedule.keys


def test_a_server_that_must_take_the_middle_of_a_true_and_a_false_state_says_so():
    assert "only 2 servers gave their state, and they differ" in check(draw_pooled(2113), story)


def test_a_server_that_is_ahead_waits_for_those_whose_worker_still_computes():
    """It has not banned a liar that the others have, and so has a faster worker than they."""
    assert "no quorum of servers" not in check(draw(387), story)


def test_a_seed_decides_all_that_happens():
    def outcome(job):
        return job.scheduler.time, summary(job.out)["audits"], story(job).replace(str(job.out), "")

    schedule = Schedule(VERIFIED | {"audit": {"by": "auto"}}, liars=[Liar(0, -1, step=4)], audit_seconds=0.5)
    assert check(schedule, outcome) == check(schedule, outcome)
