"""Commands that could overwrite a result, or fail to find one."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from quorumsgd import QuorumError, run
from quorumsgd.cli import main
from tests.commands import metrics, summary

JOB = {"transport": "inprocess", "workers": 3, "steps": 40, "eval_every": 10, "checkpoint_every": 10}
# It learns until step 20, and then a far higher rate spoils it.
SPOILT = JOB | {"schedule": {"name": "multi_step", "milestones": [20], "gamma": 400}, "keep_best": "test_loss"}
FATAL_TO_SERVER_0 = """
import multiprocessing, os, signal
def mean(rows, step):
    if step == 5 and multiprocessing.current_process().name == "server-0":
        os.kill(os.getpid(), signal.SIGKILL)
    return rows.mean(0)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_keep_best_sets_the_best_model_aside_and_lets_it_compete(tmp_path):
    assert run(SPOILT, tmp_path)["best"]["step"] == 20
    before, accuracy = (tmp_path / "best.safetensors").read_bytes(), metrics(tmp_path)[19]["accuracy"]
    for _ in range(2):
        best = run(SPOILT | {"keep_best": "accuracy"}, tmp_path, resume=True)["best"]
        assert best == {"score": "accuracy", "value": accuracy, "step": 20}
        assert (tmp_path / "best-until-40.safetensors").read_bytes() == before
        assert (tmp_path / "best.safetensors").read_bytes() == before


def test_the_best_model_outlives_a_resume_without_keep_best(tmp_path):
    run(SPOILT, tmp_path)
    before = (tmp_path / "best.safetensors").read_bytes()
    run(SPOILT | {"keep_best": None, "steps": 50}, tmp_path, resume=True)
    run(SPOILT | {"steps": 51}, tmp_path, resume=True)
    assert (tmp_path / "best-until-50.safetensors").read_bytes() == before


@pytest.mark.parametrize("also_removed", [[], ["summary.json"], ["summary.json", "model.safetensors"]])
def test_a_run_whose_checkpoints_are_gone_is_not_overwritten(also_removed, tmp_path):
    run(JOB, tmp_path)
    shutil.rmtree(tmp_path / "checkpoint")
    for name in also_removed:
        (tmp_path / name).unlink()
    before = contents(tmp_path)
    with pytest.raises(QuorumError, match="no checkpoint to go on from"):
        run(JOB | {"steps": 5}, tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_a_resume_without_a_config_needs_a_run(tmp_path, capsys):
    assert main(["run", "--out", str(tmp_path / "typo"), "--resume", "--set", "steps=500"]) == 2
    assert "holds no run to resume" in capsys.readouterr().err
    with pytest.raises(QuorumError, match="holds no run to resume"):
        run(out=tmp_path / "typo", resume=True)
    assert not (tmp_path / "typo").exists()
    assert run(JOB, tmp_path / "out")["model_sha256"] == run(out=tmp_path / "out", resume=True)["model_sha256"]


def test_the_commands_find_the_result_when_server_0_has_died(commands, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "own.py").write_text(FATAL_TO_SERVER_0)
    job = commands.config(workers=2, servers=4, f_servers=1, steps=20, rule="own.py:mean")
    commands.start("run", job, "--out", out).succeeds()
    assert not (out / "summary.json").exists()
    assert commands.start("status", out).succeeds().output.startswith("finished, at step 20")
    scores, _ = json.JSONDecoder().raw_decode(commands.start("evaluate", out, "--json").succeeds().output)
    assert scores["accuracy"] == summary(out / "server-1")["accuracy"]
    commands.start("export", out, "--out", "exported").succeeds()
    exported, trained = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "exported", out / "server-1")
    )
    assert all(exported[name].equal(trained[name]) for name in trained)
