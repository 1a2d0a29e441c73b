"""`quorumsgd.join` against a real server."""

import runpy
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from quorumsgd import QuorumError, join
from quorumsgd.config.load import read_mapping
from tests.commands import summary, until
from tests.own_loop.sites import JOB, Site, assert_same, fedavg
from tests.runs.jobs import start_server

EXAMPLE = Path(__file__).parents[2] / "examples/own_loop"


def site_that_fails_once(rank):
    """Site 1 fails in round 2, and joins again. Each has computed with torch before, and goes on after."""
    site, threads = Site(rank), set()
    Site(rank).train(Site(rank).net)

    def train(model, round):
        threads.add(threading.current_thread())
        if round == 2 and rank == 1 and not Path("failed").exists():
            raise OSError("the disk is away")
        return site.train(model)

    call = partial(join, "job.yaml", rank=rank, model=site.net, train=train, evaluate=site.evaluate)
    if rank == 1:
        with pytest.raises(QuorumError, match="train failed in round 2 with OSError: the disk is away"):
            call()
        Path("failed").touch()
        until(Path("resumed").exists)
    call()
    assert threads == {threading.current_thread()} and not psutil.Process().children()
    save_file(site.net.state_dict(), f"site-{rank}.safetensors")
    sys.exit(0)


def test_over_rpc_sites_end_with_fedavg_after_a_failure_and_a_resume(commands, tmp_path):
    commands.config(**JOB | {"workers": 2, "cluster": {"master": commands.addresses(1)[0]}})
    server = start_server(commands)
    sites = [commands.start("site", prelude=partial(site_that_fails_once, rank)) for rank in range(2)]
    until((tmp_path / "failed").exists)
    server.signal(15)
    assert server.wait() == 130 and "the disk" not in server.output
    server = start_server(commands, "--resume")
    (tmp_path / "resumed").touch()
    for command in (*sites, server):
        command.succeeds()
    expected = fedavg([Site(0), Site(1)], 4)
    for file in ("out/model", "site-0", "site-1"):
        assert_same(load_file(tmp_path / f"{file}.safetensors"), expected)


def example_site(rank):
    sys.argv[1:], sys.path[:0] = [str(rank)], [str(EXAMPLE)]
    net = runpy.run_path("train.py")["net"]
    save_file(net.state_dict(), f"site-{rank}.safetensors")
    sys.exit(0)


def test_over_grpc_the_example_votes_and_each_site_has_the_chosen_model(commands, tmp_path):
    (tmp_path / "train.py").write_text((EXAMPLE / "train.py").read_text())
    changes = {"model": f"{EXAMPLE}/net.py:build", "workers": 3, "steps": 4, "transport": "grpc", "keys": "keys"}
    commands.config(**read_mapping(EXAMPLE / "job.yaml") | changes | {"cluster": {"master": commands.addresses(1)[0]}})
    commands.start("keys", "job.yaml").succeeds()
    sites = [commands.start("site", prelude=partial(example_site, rank)) for rank in range(3)]
    for command in (start_server(commands), *sites):
        command.succeeds()
    result, model = summary(tmp_path / "out"), load_file(tmp_path / "out/model.safetensors")
    assert result["defence"] == "voted" and result["accuracy"] > 0.8
    for rank in range(3):
        own = load_file(tmp_path / f"site-{rank}.safetensors")
        assert all(torch.equal(own[name], tensor) for name, tensor in model.items())


def test_a_model_file_that_joins_when_it_is_imported_is_refused(commands, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch, quorumsgd\nnet = torch.nn.Linear(1, 1)\nquorumsgd.join('job.yaml', rank=0, model=net, train=id)"
    )
    commands.config(**JOB | {"model": "net.py:net", "cluster": {"master": commands.addresses(1)[0]}})
    server = start_server(commands)
    assert server.wait() == 2 and 'Put that call under `if __name__ == "__main__":`' in server.output


def test_a_worker_is_told_to_call_join(commands):
    commands.config(**JOB | {"cluster": {"master": commands.addresses(1)[0]}})
    worker = commands.start("worker", "job.yaml", "--rank", 0)
    assert worker.wait() == 2 and "call quorumsgd.join at each site" in worker.output
