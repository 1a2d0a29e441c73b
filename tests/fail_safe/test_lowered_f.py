"""The rule never runs with a lower f unseen, and never with one below `min_f`."""

from pathlib import Path

import pytest
import torch
import yaml

from quorumsgd import run
from quorumsgd.errors import RunError
from tests.commands import events, metrics, summary
from tests.fail_safe.faults import (
    SHORT_PATIENCE,
    in_workers,
    miss_a_deadline,
    recorded_steps,
    saved_steps,
    warnings_with,
)
from tests.runs.jobs import cluster, start_server, start_workers, undisturbed

# The median needs 2f + 1 rows, so three workers have none to spare and five have two.
THREE = {"workers": 3, "f": 1, "rule": "median", "steps": 10, "transport": "inprocess"}
FIVE = THREE | {"workers": 5}
LOWERING = THREE | {"min_f": 0}
BAD_STEPS = (3, 4, 8)


def sometimes_nan(gradient, step):
    return gradient * torch.nan if step in BAD_STEPS else gradient


def sometimes_short(gradient, step):
    return gradient[:-1] if step in BAD_STEPS else gradient


def lowering(result):
    return result["lowest_f"], result["steps_below_f"]


def test_an_unreachable_worker_that_lowers_f_shows_everywhere(commands, tmp_path):
    out = tmp_path / "out"
    cluster(commands, workers=3, f=1, min_f=0, attack="reverse", steps=10, deadline=1, audit=False)
    start_workers(commands, [0, 1])
    server = start_server(commands).succeeds()
    assert [(event["step"], event["worker"]) for event in events(out, "lowered_f")] == [(1, None)]
    assert lowering(summary(out)) == (0, 10)
    assert "f was lowered" in server.output[server.output.index("finished after 10 steps") :]
    commands.start("report", "out").succeeds()
    assert "f was lowered" in (out / "report.html").read_text()


def test_a_run_that_kept_its_f_says_nothing_of_a_lower_one(commands, tmp_path):
    out = tmp_path / "out"
    command = commands.start("run", commands.config(**FIVE, attack="crash"), "--out", "out").succeeds()
    assert lowering(summary(out)) == (1, 0) and not events(out, "lowered_f")
    commands.start("report", "out").succeeds()
    assert "f was lowered" not in command.output + (out / "report.html").read_text()


@pytest.mark.parametrize(
    "job", [LOWERING | {"attack": sometimes_nan}, FIVE | {"attack": sometimes_short}], ids=["too few rows", "proof"]
)
def test_each_spell_of_a_lower_f_is_one_event(tmp_path, job):
    result = run(job, tmp_path)
    assert [(event["step"], event["worker"]) for event in events(tmp_path, "lowered_f")] == [(3, None), (8, None)]
    assert lowering(result) == (0, 3)


def test_a_resume_remembers_that_f_was_lowered(tmp_path):
    job = LOWERING | {"attack": sometimes_nan}
    run(job | {"steps": 5}, tmp_path)
    assert lowering(run(job | {"steps": 7}, tmp_path, resume=True)) == (0, 2)
    assert lowering(run(job | {"steps": 10}, tmp_path, resume=True)) == (0, 3)
    assert [event["step"] for event in events(tmp_path, "lowered_f")] == [3, 8]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"attack": "nan"}, 1),
        ({"attack": "inf"}, 1),
        ({"attack": "wrong_shape"}, 0),
        ({"attack": "wrong_shape", "min_f": 0}, 0),
    ],
    ids=["nan", "inf", "wrong shape", "wrong shape without min_f"],
)
def test_only_a_reply_that_no_honest_worker_could_send_spends_f(changes, kept):
    calls = []

    def watched(rows, f):
        calls.append((len(rows), f))
        return rows.mean(dim=0)

    result = run(FIVE | {"rule": watched} | changes)
    assert calls[-10:] == [(4, kept)] * 10
    assert lowering(result) == (kept, 0 if kept else 10)


@pytest.mark.parametrize("arguments", [["check"], ["run", "--out", "out"]], ids=["check", "run"])
def test_a_job_in_which_one_absence_would_lower_f_gets_a_warning(commands, arguments):
    assert warnings_with("min_f", commands.start(*arguments, commands.config(**LOWERING)).succeeds().output)


@pytest.mark.parametrize(
    "changes", [{"workers": 4}, {"f": 0}, {"min_f": 1}], ids=["a spare worker", "no f", "min_f is set"]
)
def test_a_job_in_which_one_absence_cannot_lower_f_gets_no_warning(commands, changes):
    assert not warnings_with("min_f", commands.start("check", commands.config(**LOWERING | changes)).succeeds().output)


@pytest.mark.parametrize(("rule", "workers"), [("median", 5), ("krum", 7), ("bulyan", 11)])
@pytest.mark.parametrize("attackers", [1, 2])
def test_provably_bad_replies_do_not_halt_a_job_with_no_row_to_spare(rule, workers, attackers):
    job = THREE | {"rule": rule, "workers": workers, "f": 2, "attack": "wrong_shape", "attackers": attackers}
    assert lowering(run(job)) == (2 - attackers, 10)


def test_a_provably_bad_reply_does_not_excuse_an_absence():
    # One of f is left, for which krum needs 5 rows. Of 7 workers one sends a wrong shape and two have crashed.
    job = THREE | {"rule": "krum", "workers": 7, "f": 2, "quorum": 4, "attackers": 3}
    with pytest.raises(RunError, match="4 of 7 workers gave a valid reply, and rule krum needs more with min_f=2"):
        run(job | {"attack": ["crash", "wrong_shape"]})


@pytest.mark.parametrize("attack", ["nan", "crash", "silent"])
def test_one_row_to_spare_carries_a_job_through_an_attack_that_proves_nothing(attack):
    result = run(THREE | {"workers": 4, "attack": attack})
    assert (result["status"], lowering(result)) == ("finished", (1, 0))


def test_min_f_may_be_f_but_no_more(commands):
    config = commands.config(**FIVE)
    commands.start("check", config, "--set", "min_f=1").succeeds()
    refused = commands.start("check", config, "--set", "min_f=2")
    assert refused.wait() == 2 and "min_f" in refused.output


def test_min_f_lets_f_fall_that_far():
    # Two of five are gone from step 4, and three rows allow f = 1.
    result = run(FIVE | {"f": 2, "min_f": 1, "attack": {"name": "crash", "start": 4}})
    assert lowering(result) == (1, 7)


def test_a_round_waits_for_the_worker_that_it_needs(commands, tmp_path):
    out, job = tmp_path / "out", THREE | {"attack": "reverse", "transport": "rpc", "deadline": 1}
    config = commands.config(**job)
    commands.start("run", config, "--out", "out", prelude=in_workers(miss_a_deadline, out, 2, 4)).succeeds()
    assert [record["replies"] for record in metrics(out)] == [3] * 10
    assert summary(out)["model_sha256"] == undisturbed(job)
    assert lowering(summary(out)) == (1, 0) and not events(out, "lowered_f")


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_a_run_ends_rather_than_lower_f(commands, tmp_path, transport):
    out, job = tmp_path / "out", THREE | {"attack": {"name": "crash", "start": 4}, "transport": transport}
    command = commands.start("run", commands.config(**job, patience=SHORT_PATIENCE), "--out", "out")
    assert command.wait() == 1, command.output
    assert "min_f" in command.output[command.output.index("no quorum") :]
    assert recorded_steps(out) == [1, 2, 3] and saved_steps(out) == [3] and not events(out, "lowered_f")


def test_the_examples_for_a_cluster_keep_their_f():
    examples = Path(__file__).parents[2] / "examples"
    configs = {path.relative_to(examples): yaml.safe_load(path.read_text()) for path in examples.rglob("*.yaml")}
    clusters = {path: config for path, config in configs.items() if "cluster" in config and config.get("f")}
    assert clusters
    assert [str(path) for path, config in clusters.items() if config.get("min_f", config["f"]) < config["f"]] == []
