"""Runs and a grid that commit 3c5b4cf stored go on with the defaults that they began with."""

import shutil
from pathlib import Path

import pytest

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config, read_mapping
from quorumsgd.plan.prepare import prepare

STORED = Path(__file__).parent.parent

# What that commit gave when it resumed each run to step 8.
RELEASED = {
    "classes": {"test_loss": 0.2789255, "recall": 0.45},  # two momenta, and the mean recall of both classes
    "regression": {"test_loss": 85215.09},  # on unscaled targets
    "private": {"test_loss": 3.039220},  # with seeded noise
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "runs/stored/3c5b4cf", tmp_path / "stored")


def resumed(stored, name, steps):
    return run(load_config(stored / f"{name}.yaml", [f"steps={steps}"]), stored / name, resume=True)


@pytest.mark.parametrize("name", RELEASED)
def test_the_users_own_config_resumes_a_stored_run_as_the_release_did(name, stored):
    resumed(stored, name, 6)
    summary = resumed(stored, name, 8)
    assert {score: summary[score] for score in RELEASED[name]} == pytest.approx(RELEASED[name], rel=1e-5)
    assert read_mapping(stored / name / "config.yaml")["min_f"] == 0


def test_a_stored_run_with_seeded_noise_reports_no_epsilon(stored):
    summary = run(out=stored / "private", resume=True)
    assert (summary["epsilon"], summary["secret_noise"]) == (None, False)


def test_a_stored_run_still_refuses_other_data(stored):
    table = stored / "ill.csv"
    table.write_text(table.read_text().replace("yes", "no", 1))
    with pytest.raises(QuorumError, match="data was"):
        resumed(stored, "classes", 6)


def test_format_1_gives_a_worker_the_defaults_of_a_stored_run(stored):
    config = prepare(load_config(stored / "classes.yaml", ["format=1"])).config
    assert (config.worker_momentum, config.min_f) == (0.9, 0)


def test_a_stored_grid_keeps_its_defaults_and_runs_only_corrected_rules_again(commands, tmp_path):
    out = shutil.copytree(STORED / "bench/stored/3c5b4cf", tmp_path / "out")
    before = set(out.glob("cells/*"))
    assert "; 1 to run" in commands.start("bench", "out/grid.yaml", "--out", "out").succeeds().output
    (new,) = set(out.glob("cells/*")) - before
    assert new.name.startswith("lasa-") and read_mapping(new / "config.yaml")["worker_momentum"] == 0.9
    assert "; 0 would run" in commands.start("bench", "out/grid.yaml", "--out", "out", "--dry-run").succeeds().output
    today = commands.start("bench", "out/grid.yaml", "--out", "out", "--dry-run", "--set", "format=2")
    assert "; 3 would run" in today.succeeds().output
