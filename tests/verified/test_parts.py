"""The arithmetic of risk, of going back and of standing in."""

import math
import random

from quorumsgd.messages import Failure
from quorumsgd.ps.assignment import Assignment
from quorumsgd.ps.rollback import EVERY, steps_to_keep
from quorumsgd.ps.verify.ledger import Ledger
from quorumsgd.ps.verify.risk import UsualLengths, chance_of_audit


def test_a_result_twice_as_long_is_audited_sixteen_times_as_often():
    usual = UsualLengths()
    assert usual.times_usual("grad", {"row": 1.0}) == math.inf
    for length in (1.0, 1.0, 2.0, 2.0, 2.0, 50.0):
        usual.learn("grad", {"row": length, "buffers": 0.5})
    assert usual.times_usual("grad", {"row": 0.1, "buffers": 0.0}) == 1
    assert usual.times_usual("grad", {"row": 4.0, "buffers": 0.75}) == 2
    assert usual.times_usual("grad", {"row": 4.0, "buffers": 1.5}) == 3
    assert [chance_of_audit(0.001, times) for times in (1, 2, 4)] == [0.001, 0.016, 1]


def test_the_run_goes_back_to_the_last_audit_that_the_server_made_or_40_steps():
    ledger = Ledger()
    ledger.note_pass(0, 1, 0)
    assert ledger.last_sound_step(0, caught_at=2) is None
    ledger.note_unchecked(0, 2)
    ledger.note_pass(0, 100, 0)
    assert ledger.last_sound_step(0, caught_at=300) == 100
    assert ledger.last_sound_step(0, caught_at=121) == 80
    assert ledger.last_sound_step(0, caught_at=20) == 1


def test_all_of_a_liars_work_is_undone_if_the_run_can_spare_the_steps():
    ledger = Ledger()
    ledger.note_unchecked(0, 11)
    ledger.note_pass(0, 280, 0)
    assert ledger.last_sound_step(0, caught_at=300, spare_steps=289) == 10  # the steps 11 to 299
    assert ledger.last_sound_step(0, caught_at=300, spare_steps=288) == 259


def test_peers_must_have_passed_a_worker_often_enough_to_rule_collusion_out():
    ledger = Ledger()
    ledger.note_unchecked(0, 1)
    for step in (100, 200, 300):
        ledger.note_pass(0, step, 1 / 7)
    assert ledger.last_sound_step(0, caught_at=900) == 0  # 1 / 343 is too likely
    for step in (400, 500):
        ledger.note_pass(0, step, 1 / 7)
    assert ledger.last_sound_step(0, caught_at=900) == 200  # the last four give 1 / 2,401


def test_few_points_are_kept_and_one_is_near_any_step():
    kept, draws = {0}, random.Random(0)
    for step in range(EVERY, 100_001, EVERY):
        kept = kept & (steps_to_keep(step) | {0}) | {step}
        wanted = draws.randrange(step)
        assert step - max(each for each in kept if each <= wanted) <= 8 * (step - wanted) + EVERY
        assert len(kept) <= 16


def test_stand_ins_keep_their_shards_and_a_newcomer_takes_a_share():
    stand_ins = {}

    def waves(idle):
        assignment, shards, played = Assignment(stand_ins), {0, 1, 2, 3}, []
        while shards:
            played.append(assignment.next_wave(sorted(shards), idle, set()))
            shards -= set(played[-1].values())
        return played

    assert waves({3}) == [{3: 3}, {3: 0}, {3: 1}, {3: 2}]
    assert waves({1, 3}) == waves({1, 3}) == [{1: 1, 3: 3}, {3: 0, 1: 2}]


def test_a_worker_that_has_failed_or_is_slow_is_the_last_choice():
    assignment = Assignment({})
    assignment.note_failure(0, 0, Failure("rejected", "NaN", overflow=True))
    assert assignment.next_wave([0, 1], {0, 1, 2}, resting={1}) == {2: 0}
    assert assignment.next_wave([0, 1], {0}, resting=set()) == {0: 1}
    assert assignment.next_wave([0], {0}, resting=set()) == {}
