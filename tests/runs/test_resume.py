import errno
import json
import logging
import os
import random
import resource
import shutil
import signal
import time
from functools import cache
from pathlib import Path

import pytest

from quorumsgd import QuorumError, run
from quorumsgd.record import checkpoint
from tests.commands import alive, metrics, pids, reach, summary, until
from tests.runs.jobs import cluster, start_server, start_workers, undisturbed

# Everything that has state: the optimizer, the schedule, the rule, the attack and the workers' momentum.
JOB = {"workers": 3, "f": 1, "steps": 300, "checkpoint_every": 7, "eval_every": 10, "attack": "stale"}
JOB |= {"worker_momentum": 0.9}
JOB |= {"rule": "centered_clipping", "optimizer": "adam", "schedule": {"name": "step", "step_size": 9, "gamma": 0.99}}
SHORT = JOB | {"steps": 20, "transport": "inprocess"}


@cache
def expected(steps):
    return undisturbed(JOB, steps=steps)


def assert_as_if_undisturbed(out, steps):
    assert summary(out)["model_sha256"] == expected(steps)
    assert [record["step"] for record in metrics(out)] == list(range(1, steps + 1))
    assert [worker["replies"] for worker in summary(out)["workers"]] == [steps] * 3
    seconds = [record["seconds"] for record in metrics(out)]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize("transport", ["rpc", "inprocess"])
def test_a_run_that_is_stopped_in_every_way_ends_with_the_same_model(commands, tmp_path, transport):
    out, chance = tmp_path / "out", random.Random(0)
    config = commands.config(**JOB, transport=transport)
    stops = [(signal.SIGKILL, 1), (signal.SIGINT, -1), (signal.SIGKILL, -1), (signal.SIGTERM, -1), (signal.SIGTERM, 1)]
    for turn, (number, whole_group) in enumerate(stops):
        command = commands.start("run", config, "--out", "out", "--resume", "--set", "steps=3000")
        reach(out, len(metrics(out)) + (8 if turn else 1))
        children = pids(out).values() if transport == "rpc" else []
        time.sleep(chance.uniform(0, 0.05))
        os.kill(whole_group * command.pid, number)
        assert command.wait() == (-9 if number == signal.SIGKILL else 130)
        until(lambda children=children: not any(map(alive, children)))
    assert checkpoint.saved_steps(out / "checkpoint")[0] == len(metrics(out))  # the last stop lost nothing
    steps = len(metrics(out)) + 10
    commands.start("run", "--out", "out", "--resume", "--set", f"steps={steps}").succeeds()
    assert_as_if_undisturbed(out, steps)


def test_a_restarted_server_picks_up_its_running_workers(commands, tmp_path):
    cluster(commands, **JOB | {"checkpoint_every": 40})
    workers = start_workers(commands, range(3))
    for step in (5, 60):  # before the first checkpoint, and after it
        server = start_server(commands, "--resume")
        reach(tmp_path / "out", step)
        server.kill()
    start_server(commands, "--resume").succeeds()
    assert_as_if_undisturbed(tmp_path / "out", 300)
    assert [worker.wait() for worker in workers] == [0, 0, 0]


def test_raising_steps_extends_a_finished_run(tmp_path):
    run(SHORT, tmp_path)
    run(SHORT, tmp_path, resume=True)
    assert_as_if_undisturbed(tmp_path, 20)
    run(SHORT | {"steps": 33, "deadline": 5, "eval_every": 3}, tmp_path, resume=True)
    assert_as_if_undisturbed(tmp_path, 33)
    assert checkpoint.saved_steps(tmp_path / "checkpoint") == [33, 28]


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"seed": 2}, "seed was 1 and is now 2"),
        ({}, {"rule": "median"}, "rule was .*centered_clipping.* and is now median"),
        ({}, {"optimizer": {"name": "adam", "lr": 0.5}}, "optimizer was"),
        ({}, {"schedule": "constant"}, "schedule was"),
        ({}, {"steps": 10}, "is at step 20"),
        ({"schedule": "cosine"}, {"steps": 40}, "schedule.steps"),
    ],
)
def test_a_change_to_the_past_is_refused_by_name_and_touches_nothing(tmp_path, first, then, message):
    run(SHORT | first, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(QuorumError, match=message):
        run(SHORT | first | then, tmp_path, resume=True)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_worker_whose_replies_are_rejected_keeps_its_state_too(tmp_path):
    job = SHORT | {"attack": {"name": "stale", "relabel": False}}
    run(job, tmp_path)
    assert run(job | {"steps": 30}, tmp_path, resume=True)["model_sha256"] == undisturbed(job, steps=30)


def test_a_resume_leaves_another_programs_files_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(QuorumError, match="no run that can be resumed"):
        run(SHORT, tmp_path, resume=True)
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"


def test_a_schedule_may_change_for_the_steps_to_come(tmp_path):
    later = SHORT | {"steps": 30, "schedule": {"name": "multi_step", "milestones": [25]}}
    run(SHORT | {"schedule": "constant"}, tmp_path)
    assert run(later, tmp_path, resume=True)["model_sha256"] == undisturbed(later)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("server.safetensors", flip_last_byte),
        ("worker-1.safetensors", Path.unlink),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:99])),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('"replies": 20', '"replies": 21'))),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog, name, damage):
    run(SHORT, tmp_path)
    damage(tmp_path / "checkpoint/step-00000020" / name)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "lo')
    with caplog.at_level(logging.WARNING, "quorumsgd"):
        run(SHORT | {"steps": 33}, tmp_path, resume=True)
    assert "is damaged" in caplog.text and "from step 14" in caplog.text
    assert_as_if_undisturbed(tmp_path, 33)


def test_only_damaged_or_newer_checkpoints_are_an_error(tmp_path):
    run(SHORT, tmp_path)
    for path in tmp_path.glob("checkpoint/*/server.safetensors"):
        flip_last_byte(path)
    with pytest.raises(QuorumError, match="Restore one from a backup"):
        run(SHORT, tmp_path, resume=True)
    (tmp_path / "checkpoint/step-00000020/manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(QuorumError, match="Upgrade quorumsgd"):
        run(SHORT, tmp_path, resume=True)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # under the size of server.safetensors


def test_a_write_that_fails_is_a_clear_error_and_keeps_the_last_checkpoint(commands, tmp_path):
    out = tmp_path / "out"
    run(SHORT, out)
    command = commands.start("run", "--out", "out", "--resume", "--set", "steps=33", prelude=limit_file_size)
    assert (
        command.wait() == 1 and "error: cannot write" in command.output and os.strerror(errno.EFBIG) in command.output
    )
    assert sorted(path.name for path in (out / "checkpoint").iterdir()) == ["step-00000014", "step-00000020"]
    run(SHORT | {"steps": 33}, out, resume=True)
    assert_as_if_undisturbed(out, 33)


def test_a_stored_run_of_format_1_resumes(tmp_path):
    """It was made with SHORT, a hidden width of 2 and 8 steps. Never make it anew: add one for each new format."""
    out = shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "out")
    stored = summary(out)
    assert run(out / "config.yaml", out, resume=True)["model_sha256"] == stored["model_sha256"]
    longer = SHORT | {"model": {"hidden": 2}, "steps": 20, "device": "cpu"}
    assert run(longer, out, resume=True)["test_loss"] == pytest.approx(run(longer)["test_loss"], rel=1e-4)
    assert [record["step"] for record in metrics(out)] == list(range(1, 21))


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_a_run_that_began_when_auto_meant_reputation_keeps_that_rule(transport, tmp_path):
    """It was made with this job, and 8 steps."""
    out = shutil.copytree(Path(__file__).parent / "stored/format-1-auto", tmp_path / "out")
    job = {"workers": 3, "f": 1, "attack": "sign_flip", "model": {"hidden": 2}, "steps": 20, "device": "cpu"}
    resumed = run(job | {"transport": transport}, out, resume=True)["test_loss"]
    job |= {"transport": "inprocess"}
    assert resumed == pytest.approx(run(job | {"rule": "reputation"})["test_loss"], rel=1e-4)
    assert resumed != pytest.approx(run(job)["test_loss"], rel=1e-4)
