"""Sites with private data: they need no test data, choose their own batch, and may join a run later."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.errors import InputError
from quorumsgd.transport import server_tracker
from tests.commands import metrics, summary, until
from tests.runs.jobs import start_server, start_workers, undisturbed

LABELS = {"test": [0, 1, 2] * 4, **{rank: [rank % 2, 1] * 6 for rank in range(6)}}  # no site has the class 2


def write(folder, kind):
    rng = np.random.default_rng(0)
    for name, labels in LABELS.items():
        if kind == "npz":
            np.savez(folder / f"{name}.npz", x=rng.normal(size=(12, 3)), y=np.array(list("abc"))[labels])
        elif kind == "csv":
            rows = [f"{rng.normal(50, 9)},{rng.normal()},{'abc'[label]}\n" for label in labels]
            (folder / f"{name}.csv").write_text("age,dose,label\n" + "".join(rows))
        else:
            for index, label in enumerate(labels):
                (folder / f"{name}/{label}").mkdir(parents=True, exist_ok=True)
                pixels = rng.integers(0, 256, (8 if name == "test" else 11,) * 2, np.uint8)
                Image.fromarray(pixels).save(folder / f"{name}/{label}/{index}.png")
    key, suffix = ("root", "") if kind == "image_folder" else ("path", f".{kind}")
    return {"name": kind, key: f"{folder}/{{rank}}{suffix}", "test": f"{folder}/test{suffix}"}


def own(rank, test: str):
    if rank is None:
        open(test).close()
    labels = torch.tensor(LABELS["test" if rank is None else rank])
    return [TensorDataset(torch.eye(3)[labels], labels)] * 2


@pytest.mark.parametrize(
    ("kind", "transport", "addresses"),
    [
        ("csv", "grpc", "master"),
        ("npz", "rpc", "workers"),
        ("image_folder", "rpc", "master"),
        ("own", "grpc", "master"),
    ],
)
def test_a_worker_without_the_test_data_trains_the_same_model(commands, tmp_path, kind, transport, addresses):
    data = {"name": f"{__name__}:own", "test": __file__} if kind == "own" else write(tmp_path, kind)
    job = {"workers": 2, "steps": 5, "batch": 4, "data": data}
    cluster = {"master": commands.addresses(1)[0]} if addresses == "master" else {"workers": commands.addresses(2)}
    commands.config(**job, transport=transport, keys="keys", cluster=cluster)
    commands.start("keys", "job.yaml").succeeds()
    workers = start_workers(commands, range(2), "--set", "data.test=absent")
    for command in (start_server(commands), *workers):
        command.succeeds()
    assert "asks the server for the classes" in workers[0].output
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(job)


def test_a_site_with_its_own_batch_and_an_old_config_stays_in_a_run_that_has_grown(commands, tmp_path):
    out, job = tmp_path / "out", {"workers": 2, "steps": 3, "batch": 4, "data": write(tmp_path, "csv")}
    run(job | {"transport": "inprocess"}, out)
    commands.config(
        **job | {"workers": 3, "steps": 6}, transport="grpc", keys="keys", cluster={"master": commands.addresses(1)[0]}
    )
    commands.start("keys", "job.yaml").succeeds()
    shutil.move(tmp_path / "keys/authority.pem", tmp_path)
    start_workers(commands, [0], "--set", "workers=2", "--set", "batch=7")
    start_workers(commands, [1, 2])
    start_server(commands, "--resume").succeeds()
    assert [record["replies"] for record in metrics(out)] == [2] * 3 + [3] * 3
    assert [worker["replies"] for worker in summary(out)["workers"]] == [6, 6, 3]


@pytest.mark.parametrize("rule", ["auto", "reputation", "centered_clipping"])
def test_only_a_job_with_private_data_may_grow_and_none_may_shrink(tmp_path, rule):
    shared = {"workers": 5, "f": 1, "steps": 3, "batch": 4, "transport": "inprocess", "rule": rule}
    private = shared | {"data": write(tmp_path, "npz")}
    for name, job, workers in (("shared", shared, 6), ("private", private, 4)):
        run(job, tmp_path / name)
        with pytest.raises(InputError, match=f"workers was 5 and is now {workers}"):
            run(job | {"workers": workers}, tmp_path / name, resume=True)
    with pytest.raises(InputError, match="has made all its 3 steps. Raise steps too"):
        run(private | {"workers": 6}, tmp_path / "private", resume=True)
    assert run(private | {"workers": 6, "steps": 5}, tmp_path / "private", resume=True)["workers"][5]["replies"] == 2


def say_why_at_once():
    server_tracker.SECONDS_BEFORE_SAYING_WHY = 0


def test_a_site_is_told_of_its_own_slips(commands, tmp_path):
    data, (master,) = write(tmp_path, "csv"), commands.addresses(1)
    shutil.copy(tmp_path / "test.csv", tmp_path / "0.csv")
    commands.config(workers=2, batch=13, data=data, transport="grpc", keys="keys", cluster={"master": master})
    commands.start("keys", "job.yaml").succeeds()
    (site,) = start_workers(commands, [0], prelude=say_why_at_once)
    until(lambda: f"cannot reach {master}: Connection refused" in site.output)
    start_server(commands)
    (other,) = start_workers(commands, [1], "--set", "data.missing=drop")
    assert other.wait() == 2 and 'data.missing is "drop" on worker 1, but "refuse" on server 0.' in other.output
    (other,) = start_workers(commands, [1])
    until(lambda: all("has 12 samples, so a batch of 13" in each.output for each in (site, other)))
    assert "worker 0 is the test set" in site.output and "is the test set" not in other.output
    (tmp_path / "keys/authority.pem").unlink()
    adding = commands.start("keys", "job.yaml", "--set", "workers=3")
    assert adding.wait() == 2 and "but not their authority.pem" in adding.output


def test_the_page_on_three_sites_leads_to_predictions_of_the_rare_class(commands, tmp_path):
    root = Path(__file__).parents[2]
    page, example = (root / "docs/how-to/three-sites.md").read_text(), root / "examples/three_sites"
    job = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert job == yaml.safe_load((example / "job.yaml").read_text())
    commands.config(**job | {"cluster": {"master": commands.addresses(1)[0]}})
    subprocess.run([sys.executable, example / "make_tables.py"], cwd=tmp_path, check=True)
    keys, *parties, predict = (line.split() for line in re.findall(r"^quorumsgd ([^#\n]+)", page, re.MULTILINE))
    commands.start(*keys).succeeds()
    folders = {"server-0": [], **{f"worker-{rank}": [f"site-{rank}.csv", "new.csv"] for rank in range(3)}}
    started = []
    for (name, tables), arguments in zip(folders.items(), parties, strict=True):
        (tmp_path / name / "keys").mkdir(parents=True)
        for file in ("job.yaml", *tables, f"keys/{name}.pem"):
            shutil.copy(tmp_path / file, tmp_path / name / file)
        started.append(commands.start(*arguments, prelude=partial(os.chdir, name)))
    for command in started:
        command.succeeds()
    result = summary(tmp_path / "server-0/run")
    assert (result["chosen"], result["gained_by"]) == ("plain", [2]) and result["chosen_since"] in page
    commands.start(*predict, prelude=partial(os.chdir, "worker-0")).succeeds()
    fields, predicted = (pd.read_csv(tmp_path / "worker-0" / name) for name in ("new.csv", "predictions.csv"))
    is_wet = fields["rainfall"] > 1050  # nearer to rice's 1,300 mm than to any other crop's
    assert is_wet.sum() == 2 and (predicted["prediction"] == "rice").equals(is_wet)
