"""A vote on a virtual clock, so that a signal can come at any moment of a step."""

import pytest

from tests.commands import metrics, summary
from tests.simulation.invariants import check
from tests.simulation.schedule import Fault, Schedule

KEYS = {"rule": "auto", "audit": False, "workers": 4, "f": 1, "checkpoint_every": 0, "keep_best": "test_loss"}


def results(job):
    models = [(job.out / f"{name}.safetensors").read_bytes() for name in ("guarded", "plain", "model", "best")]
    scores = [(record["test_loss"], record["gains"]) for record in metrics(job.out) if "test_loss" in record]
    return models, scores, [worker["scores"] for worker in summary(job.out)["workers"]]


@pytest.fixture(scope="module")
def undisturbed():
    return check(Schedule(KEYS), results)


@pytest.mark.parametrize("step", [4, 8])
@pytest.mark.parametrize("after", [0.5, 5.5, 11], ids=["guarded", "plain", "scoring"])
def test_a_signal_at_any_moment_of_a_step_changes_neither_model(undisturbed, step, after):
    """Each of the step's three requests takes 5 seconds, which is longer than a server waits after a signal."""
    faults = [Fault("long step", f"worker-{rank}", step, seconds=5, steps=1) for rank in range(4)]
    schedule = Schedule(KEYS, [*faults, Fault("signal", step=step, after=after)])
    found, stops = check(schedule, lambda job: (results(job), job.signalled_at))
    assert found == undisturbed
    assert stops == [(step, step) if after == 11 else (step - 1, step - 1)]


def test_long_steps_are_waited_for_in_both_models_and_in_the_scoring(undisturbed):
    faults = [Fault("long step", f"worker-{rank}", 4, seconds=3 + rank, steps=1) for rank in range(4)]
    assert check(Schedule(KEYS, faults), results) == undisturbed
