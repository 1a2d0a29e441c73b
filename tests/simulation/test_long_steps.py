"""Steps that take far longer than the deadline and the patience, and workers that only say that they are computing."""

import math

import pytest

from tests.commands import events, metrics, summary
from tests.simulation.invariants import check
from tests.simulation.schedule import Fault, Schedule

# The deadline is 1 second and the patience 15, and a usual step takes 0.1.
FOUR = {"workers": 4, "f": 1, "steps": 3}


def computing(*seconds, **when):
    return [Fault("long step", f"worker-{rank}", seconds=each, **when) for rank, each in enumerate(seconds) if each]


def played(keys, faults, is_tolerable=True):
    def results(job):
        replies = [record["replies"] for record in metrics(job.out)]
        told = "\n".join([*job.warnings, *(life.ending for life in job.lives)])
        return {
            "time": job.scheduler.time,
            "replies": replies,
            "told": told,
            "lost": events(job.out, "lost"),
        } | summary(job.out)

    return check(Schedule(keys, faults, is_tolerable=is_tolerable), results)


@pytest.mark.parametrize(
    "keys",
    [
        FOUR,
        FOUR | {"f": 0},
        FOUR | {"method": "sam"},
        FOUR | {"compress": "int8"},
        FOUR | {"audit": 1},
        FOUR | {"attack": "ipm"},
        FOUR | {"servers": 4, "f_servers": 1},
        FOUR | {"workers": 8, "method": {"name": "local_sgd", "local_steps": 1, "fraction": 0.5}},
    ],
    ids=["sgd", "no f", "sam", "compress", "audit", "relay", "servers", "spares"],
)
def test_long_steps_of_unequal_length_give_the_model_of_short_ones(keys):
    seconds = [20, 21, 25, 45] * (keys["workers"] // 4)
    slow, quick = played(keys, computing(*seconds)), played(keys, [])
    assert (slow["model_sha256"], slow["replies"]) == (quick["model_sha256"], quick["replies"])
    assert not slow["lost"] and "is late" not in slow["told"] and "waits:" not in slow["told"]


def test_the_summary_has_the_time_of_a_long_step_and_not_of_its_repeats():
    workers = played(FOUR, computing(20, 21, 25, 45))["workers"]
    assert [worker["seconds"] for worker in workers] == pytest.approx([20, 21, 25, 45], rel=0.02)


def test_a_worker_that_says_for_ever_that_it_is_computing_costs_one_deadline():
    liar, quiet = played(FOUR, computing(math.inf)), played(FOUR, [])
    assert liar["time"] - quiet["time"] == pytest.approx(1, abs=0.2)
    assert [worker["missed"] for worker in liar["workers"]] == [3, 0, 0, 0] and "raise deadline" in liar["told"]


def test_among_long_steps_it_is_waited_for_once_and_for_four_times_as_long_as_the_others():
    # The first step takes 4 * 20 seconds, and the other two 20 each.
    assert played(FOUR, computing(math.inf, 20, 20, 20))["time"] == pytest.approx(120, abs=4)


def test_it_does_not_keep_a_round_from_a_worker_that_comes_back():
    result = played(FOUR, [*computing(math.inf), Fault("crash", "worker-1", step=2, seconds=5)])
    assert result["replies"] == [3, 3, 3] and result["time"] < 9


def test_it_does_not_renew_the_patience_of_a_round_that_it_cannot_complete():
    gone = [Fault("crash", f"worker-{rank}", step=2) for rank in (1, 2)]
    result = played(FOUR, [*computing(math.inf), *gone], is_tolerable=False)
    assert "no quorum at step 2" in result["told"] and result["time"] < 25


def test_a_worker_that_freezes_in_a_long_step_ends_the_run_with_advice_on_both_keys():
    faults = [*computing(20, 20), Fault("freeze", "worker-1", step=2, after=10)]
    result = played({"workers": 2, "f": 0, "steps": 3}, faults, is_tolerable=False)
    assert "raise patience (now 15 seconds) or deadline (1)" in result["told"]


def test_a_long_step_that_fails_each_time_ends_the_run_with_its_error():
    faults = [*computing(20), Fault("error", "worker-0", op="training")]
    result = played({"workers": 2, "f": 0, "steps": 3}, faults, is_tolerable=False)
    assert "no quorum at step 1" in result["told"] and "it failed with an error" in result["told"]
    assert result["time"] < 80  # two tries of 20 seconds, and then the patience
