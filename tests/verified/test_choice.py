"""Which defence `rule: auto` stands for."""

import logging

import pytest

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan.prepare import prepare
from tests.verified.jobs import JOB

SHORT = JOB | {"steps": 2}


@pytest.mark.parametrize(
    ("keys", "defence", "words"),
    [
        ({}, "none", "no defence, since f is 0"),
        ({"f": 4}, "verified", "the verified mean, since the server can repeat the workers' work"),
        ({"f": 1, "audit": "Auto"}, "verified", "the verified mean"),
        ({"f": 1, "audit": None}, "verified", "the verified mean"),
        ({"f": 1, "audit": 2}, "verified", "the verified mean"),
        ({"f": 1, "audit": False}, "voted", "the sites vote between a plain and a guarded model, since audit is"),
        ({"f": 1, "rule": "median"}, "rule", "rule median, since the config names it"),
        ({"f": 1, "rule": "median", "audit": 1}, "rule", "rule median with audits"),
        ({"f": 1, "rule": {"name": "auto", "trim": 2}}, "rule", "rule scaled_caf"),
        ({"f": 1, "format": 1}, "rule", "rule scaled_caf"),
        ({"f": 1, "format": 1, "audit": 1}, "rule", "rule scaled_caf with audits"),
    ],
    ids=str,
)
def test_the_start_up_line_and_the_summary_name_the_defence(keys, defence, words, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "quorumsgd"):
        summary = run(SHORT | keys, tmp_path)
    assert summary["defence"] == defence and f"Defence: {words}" in caplog.text
    assert run(None, tmp_path, resume=True)["defence"] == defence  # from the folder's own config


def test_only_the_verified_mean_takes_a_majority_of_attackers():
    with pytest.raises(InputError, match="f=5 needs at least 6 workers, since one must be honest"):
        prepare(load_config(SHORT | {"f": 5}))
    with pytest.raises(InputError, match=r"f=3 needs at least 7 workers \(2f \+ 1\)"):
        prepare(load_config(SHORT | {"f": 3, "audit": False}))
    with pytest.raises(InputError, match="Rule guarded runs, since the server cannot repeat the work of method"):
        prepare(load_config(SHORT | {"f": 3, "method": {"name": "diloco", "cut_short": True}}))


def test_a_resume_may_raise_f_but_not_change_the_defence(tmp_path):
    run(SHORT | {"f": 1}, tmp_path)
    for change in ({"f": 0}, {"f": 1, "audit": False}):
        with pytest.raises(InputError, match="audit was auto and is now"):
            run(SHORT | {"steps": 4} | change, tmp_path, resume=True)
    assert run(SHORT | {"steps": 4, "f": 3}, tmp_path, resume=True)["steps"] == 4
