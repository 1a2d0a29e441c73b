"""Every site ends with a copy of the model."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import quorumsgd
from quorumsgd.compute.learner import Learner
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.launch.site_copy import SiteCopy, check_folder, keeping_in
from quorumsgd.messages import ERROR, Message
from quorumsgd.plan.prepare import prepare
from quorumsgd.record.parcel import FINAL_MODEL, KEPT, Parcel
from quorumsgd.worker.final_model import Delivered, FinalModel
from tests.commands import summary
from tests.plain_pytorch.jobs import saved
from tests.runs.jobs import cluster, start_server, start_workers

ROWS = np.random.default_rng(0).normal(50, 10, (160, 2))


def write_table(path, rows):
    path.write_text("a,b,price\n" + "".join(f"{a},{b},{1000 * a}\n" for a, b in rows))


def sha256(folder):
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def test_private_sites_get_the_chosen_model_and_nothing_of_each_other(commands, tmp_path):
    for name, rows in zip((0, 1, 2, "test"), np.split(ROWS, 4), strict=True):
        write_table(tmp_path / f"{name}.csv", rows)
    data = {"name": "csv", "path": "{rank}.csv", "test": "test.csv", "label": "price"}
    job = {"workers": 3, "f": 1, "steps": 6, "batch": 4, "data": data, "loss": "mse"}
    commands.config(**job, transport="grpc", keys="keys", cluster={"master": commands.addresses(1)[0]})
    commands.start("keys", "job.yaml").succeeds()
    options = ([], ["--out", "mine"], ["--no-copy"])
    workers = [start_workers(commands, [rank], *arguments)[0] for rank, arguments in enumerate(options)]
    server = start_server(commands).succeeds()
    assert "workers 0, 1 got a copy" in server.output and "has not reached" not in server.output
    assert not any("no copy" in worker.succeeds().output for worker in workers)
    result = summary(tmp_path / "out")
    for name in ("plain", "guarded"):
        either = quorumsgd.load(tmp_path / f"out/{name}.safetensors")
        torch.testing.assert_close(either.state_dict(), saved(tmp_path / "out", name))
    shutil.rmtree(tmp_path / "out")
    assert result["defence"] == "voted" and not (tmp_path / "runs/site-2").exists()
    for copy in (tmp_path / "runs/site-0", tmp_path / "mine"):
        assert sha256(copy) == summary(copy)["model_sha256"] == result["model_sha256"]
        assert sorted(path.name for path in copy.iterdir()) == ["model.json", "model.safetensors", "summary.json"]
        assert summary(copy).keys() == {"format", "status", "steps", "site", "preprocessing", "model_sha256", "workers"}
        errors = quorumsgd.load(copy).predict(tmp_path / "test.csv") - 1000 * ROWS[120:, 0]
        assert not summary(copy)["workers"] and (errors**2).mean() == pytest.approx(result["test_loss"], rel=1e-4)


def test_several_servers_hand_over_the_best_model_too_and_name_who_lacks_it(commands, tmp_path):
    job = {"workers": 3, "quorum": 1, "steps": 4, "eval_every": 2, "keep_best": "accuracy"}
    cluster(commands, **job, servers=3, f_servers=1, deadline=3)
    (site,) = start_workers(commands, [0])
    servers = [start_server(commands, rank=rank) for rank in range(3)]
    for command in (*servers, site):
        command.succeeds()
    assert "workers 1, 2 (not connected)" in servers[0].output and "quorumsgd export" in servers[0].output
    assert sha256(tmp_path / "runs/site-0") == summary(tmp_path / "out")["model_sha256"]
    torch.testing.assert_close(saved(tmp_path / "runs/site-0", "best"), saved(tmp_path / "out", "best"))


def network(seed):
    """With a tied layer, a frozen one, and buffers of two types."""
    torch.manual_seed(0)
    frozen = nn.Linear(3, 3).requires_grad_(False)
    torch.manual_seed(seed)
    model = nn.Sequential(frozen, tied := nn.Linear(3, 3), nn.BatchNorm1d(3), tied).bfloat16()
    model(torch.randn(4, 3).bfloat16())
    return model


def offer(seed, **changes):
    content = Parcel(Learner(network(seed), nn.MSELoss())).packed(network(seed).state_dict())
    return Message(FINAL_MODEL, 5, **{"tensors": {"model": content}, "values": {"sha256": "0" * 64}} | changes)


def site(kept, needed, deadline=0):
    return FinalModel(None, Learner(network(0), nn.MSELoss()), kept.append, needed, deadline)


def test_a_site_takes_only_a_model_that_enough_servers_send():
    kept = []
    final = site(kept, needed=2)
    for server, seed in ((0, 1), (0, 1), (1, 2)):  # a liar cannot vote twice, nor hide behind another's SHA-256
        assert final.handle(server, offer(seed)).op == ERROR and "fewer than 2" in final.lack()
    assert final.handle(2, offer(2)).values[KEPT] and final.handle(0, offer(1)).op == ERROR and final.lack() is None
    (delivered,) = kept
    torch.testing.assert_close(delivered.state, dict(network(2).state_dict()), rtol=0, atol=0)
    assert offer(2).nbytes == 2 * (12 + 4 * 3) + 8  # the tied layer once, BatchNorm's four vectors, and its count


def test_the_first_server_waits_for_the_second():
    final, request = site([], needed=2, deadline=600), offer(1)
    with ThreadPoolExecutor(2) as servers:
        assert all(reply.values[KEPT] for reply in servers.map(final.handle, [0, 1], [request] * 2))


@pytest.mark.parametrize(
    "changes",
    [
        {"tensors": {}},
        {"tensors": {"model": torch.zeros(55, dtype=torch.uint8)}},
        {"tensors": {"model": torch.zeros(56)}},
        {"tensors": dict.fromkeys(["model", "net.py"], torch.zeros(56, dtype=torch.uint8))},
        {"values": {"sha256": "../" * 21 + "a"}},
        {"values": {"sha256": "0" * 64, "chosen": "\x1b"}},
    ],
)
def test_a_site_refuses_whatever_is_not_its_model(changes):
    kept = []
    assert site(kept, needed=1).handle(0, offer(1, **changes)).op == ERROR and not kept


def test_a_copy_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan, folder = prepare(load_config({"transport": "inprocess"})), tmp_path / "copy"
    first = plan.learner.model.state_dict()
    second = {name: 2 * weight for name, weight in first.items()}
    SiteCopy(plan, 0, folder).keep(Delivered(first, first, "0" * 64, 5, None))
    SiteCopy(plan, 0, folder).keep(Delivered(second, None, "1" * 64, 9, None))
    SiteCopy(plan, 0, folder).keep(Delivered(second, None, sha256(folder), 9, None))
    (earlier,) = folder.glob("until-*")
    torch.testing.assert_close([quorumsgd.load(each).state_dict() for each in (earlier, folder)], [first, second])
    assert not (folder / "best.safetensors").exists()
    (tmp_path / "runs/site-0").mkdir(parents=True)
    (tmp_path / "runs/site-0/notes.txt").touch()
    assert keeping_in(None, plan, 0) is None
    for out, message in (("runs/site-0", "holds other files"), ("runs/site-0/notes.txt/model", "cannot write to")):
        with pytest.raises(InputError, match=message):
            check_folder(tmp_path / out)
