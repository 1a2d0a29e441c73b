import json

import pytest

from tests.pins.matrix import PINS, jobs, machine, outcome

STORED = json.loads(PINS.read_text())


@pytest.mark.parametrize("name", STORED["jobs"])
def test_a_job_ends_with_its_pinned_model(name):
    found, pin = outcome(jobs()[name]), STORED["jobs"][name]
    if machine() == STORED["machine"]:
        assert found == pin
    else:  # one code or rounding that tips changes the last loss a little
        assert found["loss"] == pytest.approx(pin["loss"], rel=5e-3)
