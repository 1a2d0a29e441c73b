"""Cells of a grid on GPUs."""

import json
from collections import defaultdict

import pytest
import yaml

from quorumsgd import Config, run
from quorumsgd.bench import local
from tests.cuda.plugins import breaking_loss

BASE = {"workers": 3, "f": 1, "steps": 3, "attack": "reverse", "device": "cuda"}
TELLS_ITS_PLACE = """
import os
from tests import stand_in

calls = []

def rule(rows):
    calls.append(rows.is_cuda)
    with open({path!r}, "a") as places:
        print(os.getpid(), *stand_in.contexts(), len(calls), file=places)
    return rows.mean(dim=0)
"""


def bench(commands, tmp_path, base, vary, *options):
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump({"base": BASE | base, "vary": vary}))
    commands.start("bench", "grid.yaml", "--out", "out", *options).succeeds()
    return [tmp_path / "out" / cell["folder"] for cell in json.loads((tmp_path / "out/grid.json").read_text())["cells"]]


def test_cells_take_turns_in_one_process_for_each_slot_and_share_nothing_else(commands, tmp_path, stand_in):
    (tmp_path / "tells.py").write_text(TELLS_ITS_PLACE.format(path=str(tmp_path / "places")))
    cells = bench(commands, tmp_path, {"rule": "tells.py:rule"}, {"seed": list(range(8))}, "--jobs", 4)
    gpus, calls = defaultdict(set), []
    for pid, gpu, call in map(str.split, (tmp_path / "places").read_text().splitlines()):
        gpus[pid].add(gpu)
        calls.append(call)
    assert sorted(map(sorted, gpus.values())) == [["0"], ["0"], ["1"], ["1"]]
    assert sorted(calls) == ["1"] * 8 + ["2"] * 8 + ["3"] * 8
    alone = run(cells[-1] / "config.yaml")
    assert json.loads((cells[-1] / "summary.json").read_text())["model_sha256"] == alone["model_sha256"]


def test_a_cell_that_breaks_its_gpu_or_needs_to_fork_takes_no_other_with_it(commands, tmp_path, stand_in):
    loss = breaking_loss(tmp_path, where=f"os.path.exists({str(tmp_path / 'out/grid.json')!r})")  # past the check
    cells = bench(commands, tmp_path, {"loss": loss}, {"seed": [1, 2], "transport": ["inprocess", "rpc"]}, "--jobs", 1)
    assert "illegal memory access" in (cells[0] / "failure.txt").read_text()
    assert all((cell / "summary.json").exists() for cell in cells[1:])


@pytest.mark.parametrize(
    ("keys", "cores", "expected"),
    [
        ({}, 16, 8),
        ({}, 4, 4),
        ({}, 1, 2),
        ({"model": {"hidden": [2500, 2500]}}, 16, 2),
        ({"transport": "rpc"}, 16, 2),
        ({"device": "cpu"}, 16, 16),
    ],
)
def test_several_small_cells_share_each_of_two_gpus(stand_in, monkeypatch, keys, cores, expected):
    monkeypatch.setattr(local, "usable_cores", lambda: list(range(cores)))
    assert local.default_jobs([Config(**{"transport": "inprocess"} | keys)], {}) == expected
