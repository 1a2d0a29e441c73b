"""`quorumsgd bench`, as real processes."""

import csv
import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from quorumsgd import run
from quorumsgd.bench.grid import READY_MADE, read_grid
from quorumsgd.bench.imports import imported_files
from quorumsgd.bench.labels import label_of
from quorumsgd.bench.naming import cell_folder
from quorumsgd.bench.record import Manifest
from quorumsgd.bench.report.results import Results
from quorumsgd.config.load import config_data, load_config
from quorumsgd.launch.local import prepare_local
from quorumsgd.plan.memo import Memo
from quorumsgd.plan.prepare import check_names
from quorumsgd.registry import ATTACKS
from tests.commands import alive, metrics, summary, until

BASE = {"workers": 5, "f": 1, "steps": 6}
OWN_RULE = """
import os, signal
def broken(rows): raise ValueError("no such luck")
def fatal(rows): os.kill(os.getpid(), signal.SIGKILL)
def mean(rows): return rows.mean(0)
"""
ENDS_SERVER_0 = """
import multiprocessing, os, signal
def mean(rows):
    if multiprocessing.current_process().name == "server-0":
        os.kill(os.getpid(), signal.SIGKILL)
    return rows.mean(0)
"""


def bench(commands, *arguments, **grid):
    return commands.start("bench", commands.config("grid.yaml", **grid), "--out", "out", *arguments)


def results(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summaries(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("cells/*/summary.json")}


def test_each_cell_is_the_run_of_its_config_and_every_outcome_is_recorded(commands, tmp_path):
    (tmp_path / "own.py").write_text(OWN_RULE)
    vary = {"rule": ["median", "average", "bulyan", "own.py:broken", "own.py:fatal"], "attack.scale": [2, 1e30]}
    grid = {"base": BASE | {"attack": "reverse"}, "vary": vary}
    first = bench(commands, **grid).succeeds()
    rows = results(tmp_path / "out")
    assert list(rows[0])[:4] == ["rule", "attack.scale", "accuracy", "status"] and "left]" in first.output
    assert [row["status"] for row in rows] == ["finished"] * 3 + ["diverged"] + ["infeasible"] * 2 + ["failed"] * 4
    assert (
        "at least 7 workers" in rows[4]["detail"]
        and "no such luck" in rows[6]["detail"]
        and "SIGKILL" in rows[8]["detail"]
    )
    alone = run(BASE | {"rule": "median", "attack": {"name": "reverse", "scale": 2}, "transport": "inprocess"})
    assert (float(rows[0]["accuracy"]), rows[0]["model_sha256"]) == (alone["accuracy"], alone["model_sha256"])
    assert (tmp_path / "out/report.html").exists()
    assert "; 0 would run" in bench(commands, "--dry-run", **grid).succeeds().output
    assert "; 4 would run" in bench(commands, "--dry-run", "--retry-failed", **grid).succeeds().output


def test_a_cell_whose_first_server_has_died_has_the_result_of_the_next(commands, tmp_path):
    (tmp_path / "own.py").write_text(ENDS_SERVER_0)
    base = {"workers": 2, "steps": 3, "servers": 4, "f_servers": 1, "transport": "rpc", "eval_every": 1}
    grid, out = {"base": base, "vary": {"rule": ["own.py:mean"]}}, tmp_path / "out"
    bench(commands, **grid).succeeds()
    (row,) = results(out)
    cell = out / row["folder"]
    assert not (cell / "summary.json").exists() and not (cell / "failure.txt").exists()
    assert (row["status"], row["model_sha256"]) == ("finished", summary(cell / "server-1")["model_sha256"])
    (reported,) = Results(Manifest.read(out), out).runs
    assert set(reported.course.curves["accuracy"]) == {1, 2, 3}
    assert "; 0 would run" in bench(commands, "--dry-run", "--retry-failed", **grid).succeeds().output


def test_a_grown_grid_reuses_its_cells_and_a_changed_one_does_not(commands, tmp_path):
    out, own = tmp_path / "out", tmp_path / "own.py"
    own.write_text(OWN_RULE)
    bench(commands, base=BASE, vary={"rule": ["median", "own.py:mean"]}).succeeds()
    before = summaries(out)
    vary = {"seed": [2, 1], "rule": ["own.py:mean", "Median"], "transport": ["inprocess", "rpc"]}
    assert "6 to run" in bench(commands, base=BASE, vary=vary).succeeds().output
    assert before.items() < summaries(out).items() and len({row["model_sha256"] for row in results(out)}) == 4
    assert (
        "; 8 would run"
        in bench(commands, "--dry-run", "--set", "optimizer.lr=0.2", base=BASE, vary=vary).succeeds().output
    )
    own.write_text(OWN_RULE.replace("rows.mean(0)", "rows.sum(0)"))
    assert "; 4 would run" in bench(commands, "--dry-run", base=BASE, vary=vary).succeeds().output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_grid_that_is_cut_short_goes_on_where_it_was(commands, tmp_path, number):
    out, grid = tmp_path / "out", {"base": BASE | {"checkpoint_every": 20}, "vary": {"steps": [3, 700]}}
    first = bench(commands, **grid)
    until(lambda: summaries(out) and any(len(metrics(cell)) > 50 for cell in out.glob("cells/*")))
    cells, done = [child.pid for child in psutil.Process(first.pid).children()], summaries(out)
    os.kill(first.pid, number)
    assert first.wait() == (130 if number == signal.SIGINT else -9)
    until(lambda: not any(map(alive, cells)))
    commands.start("report", "out").succeeds()
    assert "unfinished: 1 cell is missing" in (out / "report.html").read_text()
    assert [row["status"] for row in results(out)] == ["finished", "missing"]
    assert "1 to run" in bench(commands, **grid).succeeds().output
    last = results(out)[1]
    assert (
        done.items() < summaries(out).items()
        and "resuming after step" in (out / last["folder"] / "log.txt").read_text()
    )
    assert last["model_sha256"] == run(BASE | {"steps": 700, "transport": "inprocess"})["model_sha256"]


def test_a_tuned_key_is_chosen_for_each_rule(commands, tmp_path):
    base = BASE | {"steps": 30, "worker_momentum": 0}
    bench(
        commands, base=base, vary={"rule": ["median", "sign_majority"]}, tune={"optimizer.lr": [0.01, 0.5]}
    ).succeeds()
    rows = results(tmp_path / "out")
    assert [(row["rule"], row["optimizer.lr"]) for row in rows if row["chosen"] == "true"] == [
        ("median", "0.5"),
        ("sign_majority", "0.01"),
    ]
    assert all(row["validation_accuracy"] for row in rows)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"vary": {"rule": ["median", "krumm"]}}, "cell with rule krumm:\n.*Did you mean krum"),
        ({"base": {"workers": 3, "f": 5}, "vary": {"attack": ["none", {"name": "alie", "y": 1}]}}, "no option 'y'"),
        ({"vary": {"wrokers": [3]}}, "Did you mean workers"),
        ({"vary": {"model": ["mlp", "convnet"]}}, "needs images of at least"),
        ({"vary": {"rule": "median"}}, "List at least one value"),
        ({"vary": {"seed": [1, 1]}}, "lists seed '1' 2 times"),
        ({"steps": 5, "vary": {"seed": [1]}}, "Put config keys under base"),
        ({"base": {"steps": 5}}, "varies nothing"),
        ({"tune": {"seed": [1, 2]}}, "cannot be tuned"),
        ({"base": {"validation": 0}, "tune": {"batch": [8, 16]}}, "needs a validation split"),
        ({"vary": dict.fromkeys(("seed", "steps", "batch"), list(range(1, 50)))}, "limit is 100,000"),
        ({"format": 2, "vary": {"seed": [1]}}, "upgrade quorumsgd"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(commands, tmp_path, grid, message):
    refused = bench(commands, **grid)
    assert refused.wait() == 2 and not (tmp_path / "out").exists()
    assert re.search(message, refused.output)


@pytest.mark.parametrize("name", ["summary.json", "results.csv"])
def test_a_folder_with_other_results_is_left_alone(commands, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    refused = bench(commands, vary={"seed": [1]})
    assert refused.wait() == 2 and f"holds {name}" in refused.output and len(list(tmp_path.glob("out/*"))) == 1


def test_a_label_names_a_plugin_and_is_no_option_unless_the_plugin_has_one(tmp_path):
    vary = {
        "rule": [{"name": "krum", "label": "from $5"}, ["nnm", {"name": "median", "Label": 2}]],
        "data": [{"name": "csv", "path": "t.csv", "label": "kind"}],
        "optimizer": [{"lr": 0.5, "label": "fast"}],
    }
    (tmp_path / "grid.yaml").write_text(json.dumps({"vary": vary}))
    assert read_grid(tmp_path / "grid.yaml").axes == {
        "rule": {"from $5": {"name": "krum"}, "nnm+2": ["nnm", {"name": "median"}]},
        "data": {"csv(path=t.csv, label=kind)": vary["data"][0]},
        "optimizer": {"fast": {"lr": 0.5}},
    }


def test_a_cell_is_stale_once_a_module_that_its_plugin_imports_has_changed(commands, tmp_path):
    (tmp_path / "parts").mkdir()
    files = {
        "own.py": "def mean(rows):\n    from parts import scaling\n    return scaling.scaled(rows.mean(0))",
        "parts/__init__.py": "",
        "parts/scaling.py": "from .constants import FACTOR\nscaled = lambda row: FACTOR * row",
        "parts/constants.py": "FACTOR = 1",
        "parts/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    grid = {"base": BASE, "vary": {"rule": ["median", {"name": "own.py:mean", "label": "Ours"}]}}
    bench(commands, **grid).succeeds()
    assert [(row["rule"], row["status"]) for row in results(tmp_path / "out")][1] == ("Ours", "finished")
    grid["vary"]["rule"][1]["label"] = "Renamed"
    for name, stale in (("parts/unused.py", 0), ("parts/constants.py", 1)):
        (tmp_path / name).write_text("FACTOR = 20")
        assert f"; {stale} would run" in bench(commands, "--dry-run", **grid).succeeds().output


def test_an_import_that_cannot_be_followed_is_warned_of_unless_it_is_optional(tmp_path, caplog):
    code = "import json\ndef rule():\n import far_away\n try:\n  import not_installed\n except ImportError:\n  pass"
    (tmp_path / "own.py").write_text(code)
    assert imported_files(tmp_path / "own.py") == []
    assert len(caplog.messages) == 1 and "imports far_away, which is not on the path" in caplog.messages[0]


EDITS_ITS_HELPER = """
import pathlib
def mean(rows):
    helper = pathlib.Path(__file__).with_name("helper.py")
    if helper.with_name("edit").exists():
        helper.with_name("edit").unlink()
        helper.write_text("FACTOR = 0.0")
    from helper import FACTOR
    return FACTOR * rows.mean(0)
"""


def test_no_cell_keeps_a_result_of_code_that_was_edited_while_the_grid_ran(commands, tmp_path):
    for name, text in {"own.py": EDITS_ITS_HELPER, "helper.py": "FACTOR = 1", "edit": ""}.items():
        (tmp_path / name).write_text(text)
    grid = {"base": BASE, "vary": {"rule": ["own.py:mean", "average"], "seed": [1, 2]}}
    bench(commands, "--jobs", "1", **grid).succeeds()
    rows = results(tmp_path / "out")
    assert [row["status"] for row in rows] == ["failed", "failed", "finished", "finished"]
    assert all("helper.py changed while the grid ran" in row["detail"] for row in rows[:2])
    (tmp_path / "helper.py").write_text("FACTOR = 1")
    bench(commands, "--retry-failed", **grid).succeeds()
    losses = [float(row["test_loss"]) for row in results(tmp_path / "out")]
    assert losses[:2] == pytest.approx(losses[2:], rel=1e-4)


def test_sharing_work_between_checks_changes_no_cells_name(tmp_path):
    vary = {
        "seed": [1, 2],
        "data": ["digits", "two_digits"],
        "model.hidden": [3, 4],
        "validation": [0, 0.1],
        "f": [0, 1],
    }
    (tmp_path / "grid.yaml").write_text(json.dumps({"base": {"workers": 3, "epochs": 1}, "vary": vary}))
    grid, loaded, memo = read_grid(tmp_path / "grid.yaml"), {}, Memo()
    for config in map(grid.config, sorted(grid.points(), key=lambda point: (point["data"], point["model.hidden"]))):
        shared, alone = prepare_local(config, loaded, memo=memo), prepare_local(config)
        assert cell_folder(shared, tmp_path) == cell_folder(alone, tmp_path)
        assert shared.learner.snapshot()["parameters"].equal(alone.learner.snapshot()["parameters"])


def test_labels():
    values = [1e-3, None, True, [100, 200], {"name": "ipm", "epsilon": 2}, ["arc", {"name": "flag", "r": 4}]]
    assert list(map(label_of, values)) == ["0.001", "null", "true", "[100, 200]", "ipm(epsilon=2)", "arc+flag(r=4)"]


@pytest.mark.parametrize("name", sorted(path.stem for path in READY_MADE.glob("*.yaml")))
def test_the_ready_made_grids_name_only_what_exists(name):
    grid = read_grid(Path(name))
    for point in grid.points():
        check_names(grid.config(point))
    if name == "standard":
        gradient = {entry.name for entry in ATTACKS.entries() if entry.built_in and entry.factory.kind == "gradient"}
        assert gradient | {"label_flip"} <= {label.partition("(")[0] for label in grid.axes["attack"]}


def test_the_default_defences_do_not_pass_for_the_rules_in_them(commands, tmp_path):
    cases = {"default": {}, "private": {"audit": False}, "plain": {"rule": "average"}, "named": {"rule": "guarded"}}
    (tmp_path / "own.py").write_text("def mine(outputs, targets):\n    return 1.0\nmine.higher_is_better = False\n")
    base = BASE | {"metrics": ["own.py:mine"]}
    bench(commands, base=base, cases=cases, vary={"attack": ["none", "reverse"]}).succeeds()
    assert all(cell.signs == {"mine": -1} for cell in Manifest.read(tmp_path / "out").cells)
    rows, names = results(tmp_path / "out"), ["verified", "voted", "average", "guarded"]
    assert [row["folder"].removeprefix("cells/").partition("-")[0] for row in rows[::2]] == names
    assert [row["defence"] for row in rows] == ["verified"] * 2 + ["voted"] * 2 + ["rule"] * 4
    assert [row["chosen_model"] for row in rows[::2]] == ["", "guarded", "", ""]  # since no site gains
    assert rows[0]["model_sha256"] == rows[1]["model_sha256"]
    shown = ["verified mean", "vote", "average", "guarded"]
    assert [row["rule_that_ran"] for row in rows[::2]] == shown
    assert Results(Manifest.read(tmp_path / "out"), tmp_path / "out").rules == shown


def test_an_audited_cell_of_the_first_release_keeps_its_name(tmp_path):
    keys = {"format": 1, "steps": 3, "rule": "median", "attack": "reverse", "audit": 1, "transport": "inprocess"}
    plan, name = prepare_local(load_config(BASE | keys)), "cells/median-reverse-1-285922f75399"  # as 3c5b4cf named it
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "config.yaml").write_text(json.dumps(config_data(plan.config)))
    assert cell_folder(plan, tmp_path) == name


def test_a_benchmark_of_format_1_opens_and_has_nothing_left_to_run(commands, tmp_path):
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "out")
    before = results(tmp_path / "out")
    assert "0 to run" in commands.start("bench", "out/grid.yaml", "--out", "out").succeeds().output
    assert [{key: row[key] for key in before[0]} for row in results(tmp_path / "out")] == before
